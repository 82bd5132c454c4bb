"""Steps that the gateway gives to every server."""
