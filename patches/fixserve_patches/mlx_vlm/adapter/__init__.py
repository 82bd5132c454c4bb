"""The only code that touches mlx-vlm's private names. It offers types and stages."""
