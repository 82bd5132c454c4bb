"""The fixes of mlx-vlm, each in the module that is named as its id."""
