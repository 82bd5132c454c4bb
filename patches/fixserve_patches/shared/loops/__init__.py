"""Finds a reply that only repeats itself."""
