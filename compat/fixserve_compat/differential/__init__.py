"""Sends the same seeded traffic to the bare and the patched server, and judges each difference."""
