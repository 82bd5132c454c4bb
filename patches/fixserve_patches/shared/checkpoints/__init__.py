"""Where checkpoints go and which are kept. Free of any server: states are opaque here."""
