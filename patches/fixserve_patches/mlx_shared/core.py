"""What both servers take from MLX and from mlx-lm's design. Importing this does not import MLX."""

from typing import Any

from fixserve_patches.lazy import LazyModule

mx: Any = LazyModule("mlx.core")
Cache = list[Any]


def generated_in(step: Any) -> list[Any]:
    """The token responses in what a step of `BatchGenerator` returned."""
    responses: list[Any] = step[1] if isinstance(step, tuple) else step
    return responses
