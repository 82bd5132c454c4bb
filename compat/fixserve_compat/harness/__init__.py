"""Starts real servers for a case, and talks to them."""
