"""Holds a reply to its schema and to `tool_choice`, with llguidance."""
