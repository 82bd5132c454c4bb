"""The fixes of llama-cpp-python, each in the module that is named as its id."""
