"""Holds what the fixes know of llama-server: its flags, its routes and its dialects."""
