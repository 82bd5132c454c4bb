"""Models, cases and workloads for mlx-lm."""
