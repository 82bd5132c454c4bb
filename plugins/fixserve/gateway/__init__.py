"""The gateway: runs a server as its child, and relays requests to it through layers."""
