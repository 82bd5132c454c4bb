"""What a GGUF file tells about its model, for the servers that are built on llama.cpp."""
