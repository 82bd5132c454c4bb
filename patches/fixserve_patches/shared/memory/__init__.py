"""One budget for a server's weights, running requests, prompt cache and checkpoints."""
