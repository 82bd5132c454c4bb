"""Reads what a GGUF file says about its model, for the servers that are built on llama.cpp."""
