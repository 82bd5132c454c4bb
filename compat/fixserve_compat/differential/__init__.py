"""The same seeded traffic at the bare and the patched server, and what differs between them."""
