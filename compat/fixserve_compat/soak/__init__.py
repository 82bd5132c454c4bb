"""Sends long, seeded traffic to a server that the soak starts itself."""
