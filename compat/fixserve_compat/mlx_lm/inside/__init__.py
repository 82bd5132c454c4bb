"""Functions that run inside the upstream process. MLX is imported where it is used."""
