"""What runs at interpreter start-up. This folder goes on PYTHONPATH: keep its names unusual."""
