"""Fixes for oMLX."""
