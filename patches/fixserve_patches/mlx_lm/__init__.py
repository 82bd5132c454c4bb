"""Fixes for mlx-lm."""

from fixserve_patches.mlx_lm.adapter.history import remember_tokens

__all__ = ["remember_tokens"]
