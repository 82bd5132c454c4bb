"""GBNF grammars, free of any server."""
