"""Fixes for llama.cpp's native server. All of them run in the gateway."""
