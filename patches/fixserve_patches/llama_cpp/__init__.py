"""Fixes for llama-cpp-python."""
