"""Runs every case on every release, and reports the verdicts."""
