"""Models and cases for mlx-vlm."""
