"""The fixes of llama-server, each in the module that is named as its id."""
