"""Gives a model's name and context as the server's clients are told them."""

from pathlib import Path

from fixserve_patches.mlx.context_size import context_size
from fixserve_patches.mlx_lm.adapter import server, types
from fixserve_patches.mlx_lm.adapter.state import model_state


def as_listed(name: str) -> str:
    """Return a model's name as upstream lists it, which for a folder is its full path."""
    return str(Path(name).resolve()) if name and Path(name).exists() else name


def context_of_loaded(provider: types.ModelProvider) -> int | None:
    """Return the loaded model's own context size, or as much of it as the memory budget holds."""
    size = context_size(server.name_in(provider))
    admission = model_state(provider.model).admission
    return admission.footprint.context_to_advertise(size) if size and admission else size
