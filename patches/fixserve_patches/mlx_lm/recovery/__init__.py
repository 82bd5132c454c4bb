"""How the server survives a failure: see docs/mlx-lm.md, "When generation fails"."""
