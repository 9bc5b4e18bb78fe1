"""Counts in Redis or Valkey."""
