"""Requests and replies of the LLM APIs, as types. No I/O, and only the standard library."""
