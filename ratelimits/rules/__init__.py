"""The policies, tiers and overrides as each process holds them: compiled, immutable and kept fresh."""
