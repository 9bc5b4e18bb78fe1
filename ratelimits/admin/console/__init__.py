"""The operator's console: pages that the admin of policies carries."""
