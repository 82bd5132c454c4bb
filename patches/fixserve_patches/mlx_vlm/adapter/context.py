"""The context size that holds for a model on this server."""

from fixserve_patches.mlx.context_size import context_size
from fixserve_patches.mlx_vlm.adapter.upstream import configured_context


def context_of(model: str | None) -> int | None:
    """Return the model's context or the server's limit, whichever is less, or None if unknown."""
    sizes = (configured_context(), context_size(model) if model else None)
    return min((size for size in sizes if size), default=None)
