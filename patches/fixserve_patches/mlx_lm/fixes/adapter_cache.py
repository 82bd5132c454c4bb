"""An adapter that was trained further answers from the cache of its earlier weights.

Empties the prompt cache when an adapter is loaded again with other files.
"""

from pathlib import Path

from fixserve import ModuleFix
from fixserve_patches.mlx_lm.adapter import server, store
from fixserve_patches.mlx_lm.adapter.state import server_state

FIX = ModuleFix(__name__)


def _files_in(folder: str) -> set[tuple[str, int, int]]:
    """Return the name, size and time of each file, or nothing if the folder cannot be read."""
    try:
        stats = {path.name: path.stat() for path in Path(folder).iterdir()}
    except OSError:
        return set()
    return {(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}


@FIX.at(server.taken_up)
def _check_adapter(job: server.Job) -> None:
    """Empty the store if the adapter has other files than at its last load.

    Caches go by the adapter's path, and training writes new weights to the same one.
    """
    adapter = job.provider.model_key[1] if job.provider.model_key else None
    if adapter is None:
        return
    state = job.model_state
    if state.adapter_files is None:
        state.adapter_files = _files_in(adapter)
    known = server_state(job.server).adapter_files
    earlier_files = known.get(adapter, state.adapter_files)
    known[adapter] = state.adapter_files
    if earlier_files != state.adapter_files:
        store.empty_store(job.server.prompt_cache)
        FIX.record("repaired", "emptied the prompt cache, as an adapter's files have changed")
