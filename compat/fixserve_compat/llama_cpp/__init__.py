"""Models and cases for llama-cpp-python."""
