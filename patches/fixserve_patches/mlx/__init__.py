"""Holds what the fixes for mlx-lm and for mlx-vlm have in common."""
