"""Holds what both MLX servers take from MLX and from mlx-lm's caches."""
