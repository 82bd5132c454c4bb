"""An adapter that is loaded anew does not get the caches of its earlier weights."""

from pathlib import Path

from fixserve import Fix, record
from fixserve_patches.features.upstream import attached
from fixserve_patches.mlx_lm.adapter.server import Job, taken_up
from fixserve_patches.mlx_lm.adapter.store import empty_store

ID = "mlx-lm.adapter-cache"


def _files_in(folder: str) -> object:
    try:
        return {(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in Path(folder).iterdir()}
    except OSError:
        return None


def _check_adapter(job: Job) -> None:
    """Caches go by the adapter's path, and training writes new weights to the same one."""
    if job.provider.model_key and (adapter := job.provider.model_key[1]) is not None:
        files = attached(job.provider.model, "adapter_files", lambda: _files_in(adapter))
        known = attached(job.server, "adapters", dict[str, object])
        if known.setdefault(adapter, files) != files:
            known[adapter] = files
            empty_store(job.server.prompt_cache)
            record(ID, "repaired", "emptied the prompt cache, as an adapter's files have changed")


FIX = Fix(
    id=ID,
    symptom="An adapter that was trained further answers from the cache of its earlier weights.",
    remedy="Empties the prompt cache when an adapter is loaded again with other files.",
    wraps=(taken_up(_check_adapter),),
)
