"""Runs at interpreter start-up. This folder goes on PYTHONPATH, so keep its names unusual."""
