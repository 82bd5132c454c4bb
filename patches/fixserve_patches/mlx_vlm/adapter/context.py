"""The context size that holds for a model on this server."""

from fixserve_patches.mlx.context_size import context_size
from fixserve_patches.mlx_vlm.adapter.upstream import configured_context


def context_of(model: str | None) -> int | None:
    sizes = (configured_context(), model and context_size(model))
    return min((size for size in sizes if size), default=None)
