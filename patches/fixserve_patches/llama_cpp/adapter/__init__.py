"""The only code that touches llama-cpp-python's private names. It offers types and stages."""
