"""The fixes of mlx-lm, each in the module that is named as its id."""
