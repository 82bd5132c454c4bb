"""The only code that touches mlx-lm's private names. It offers types and stages."""
