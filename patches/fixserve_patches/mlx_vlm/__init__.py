"""Fixes for mlx-vlm."""
