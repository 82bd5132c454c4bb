"""An adapter that was trained further answers from the cache of its earlier weights.

Empties the prompt cache when an adapter is loaded again with other files.
"""

from pathlib import Path

from fixserve import ModuleFix, attached
from fixserve_patches.mlx_lm.adapter import server, store

FIX = ModuleFix(__name__)


def _files_in(folder: str) -> object:
    try:
        return {(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in Path(folder).iterdir()}
    except OSError:
        return None


@FIX.at(server.taken_up)
def _check_adapter(job: server.Job) -> None:
    """Caches go by the adapter's path, and training writes new weights to the same one."""
    if job.provider.model_key and (adapter := job.provider.model_key[1]) is not None:
        files = attached(job.provider.model, "adapter_files", lambda: _files_in(adapter))
        known = attached(job.server, "adapters", dict[str, object])
        if known.setdefault(adapter, files) != files:
            known[adapter] = files
            store.empty_store(job.server.prompt_cache)
            FIX.record("repaired", "emptied the prompt cache, as an adapter's files have changed")
