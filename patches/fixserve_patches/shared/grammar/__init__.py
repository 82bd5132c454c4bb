"""Keeps GBNF grammars and JSON schemas within what native code can safely compile."""
