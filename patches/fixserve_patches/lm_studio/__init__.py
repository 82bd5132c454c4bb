"""Fixes for mlx-engine, with which LM Studio runs MLX models."""
