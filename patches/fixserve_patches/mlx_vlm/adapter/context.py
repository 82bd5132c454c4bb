"""The context size that holds for a model on this server."""

from fixserve_patches.mlx.context_size import context_size
from fixserve_patches.mlx_vlm.adapter.upstream import (
    configured_context,
    loaded_generator,
    loaded_model,
)
from fixserve_patches.mlx_vlm.state import model_state


def context_of(model: str | None) -> int | None:
    """Return the model's context or the server's limit, whichever is less, or None if unknown."""
    sizes = (configured_context(), context_size(model) if model else None)
    return min((size for size in sizes if size), default=None)


def context_to_list(name: str) -> int | None:
    """Return a model's context, or for the loaded one as much of it as fits the memory budget."""
    context = context_of(name)
    owner = loaded_generator()
    if not context or owner is None or name != loaded_model():
        return context
    budget = model_state(owner).budget
    return budget.admission.footprint.context_to_advertise(context) if budget else context
