"""Holds what `disk-cache` does on both MLX servers."""

from collections.abc import Callable
from functools import partial
from importlib import metadata

from fixserve_patches.mlx import disk_codec
from fixserve_patches.mlx.adapter.core import Cache, mx
from fixserve_patches.mlx.model_names import folder_of
from fixserve_patches.shared.checkpoints.plan import NEAR
from fixserve_patches.shared.checkpoints.tokens import length
from fixserve_patches.shared.disk.cache_files import CacheFiles
from fixserve_patches.shared.disk.identity import fingerprint, model_files
from fixserve_patches.shared.disk.process import open_cache_files
from fixserve_patches.shared.disk.restoring import restore_furthest


def cache_files_for(fix_id: str, names: list[str | None], settings: object) -> CacheFiles | None:
    """Return a model's cache files, or None if the files of the model itself are gone.

    `names` are those of the model, and then of its adapter and its draft.
    """
    server = fix_id.partition(".")[0]
    try:
        files = [fingerprint(model_files(name and folder_of(name))) for name in names]
        engine = [metadata.version(name) for name in ("mlx", server)]
    except (OSError, metadata.PackageNotFoundError):
        return None
    if not all(found for name, found in zip(names, files, strict=True) if name):
        return None
    return open_cache_files(fix_id, str(names[0]), files, engine, mx.default_device(), settings)


def restore(
    cache_files: CacheFiles,
    prompt: bytes,
    held: int,
    blank: Callable[[], Cache],
    *,
    with_checkpoint: bool,
) -> tuple[Cache, int] | None:
    """Return a cache from disk and its position, if that is beyond the `held` tokens in memory."""
    if length(prompt) - held <= NEAR:
        return None
    load = partial(disk_codec.restore, blank())
    return restore_furthest(cache_files, prompt, held, load, with_checkpoint=with_checkpoint)
