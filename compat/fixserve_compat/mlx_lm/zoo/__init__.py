"""Tiny random models of mlx-lm's architectures. These modules run in the upstream's Python."""
