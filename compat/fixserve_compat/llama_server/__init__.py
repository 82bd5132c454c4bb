"""Builds, models and cases for llama.cpp's native server."""
