"""An adapter that is loaded anew does not get the caches of its earlier weights."""

from pathlib import Path
from typing import Any

from fixserve import Fix, Wrap, record
from fixserve_patches.mlx_lm.upstream import RESPONDER, Wrapped, empty_store

ID = "mlx-lm.adapter-cache"

_SEEN = "_fixserve_adapter_seen"


def _files_in(folder: str) -> object:
    try:
        return {(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in Path(folder).iterdir()}
    except OSError:
        return None


def _tokenize(wrapped: Wrapped, responder: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Caches go by the adapter's path, and training writes new weights to the same one."""
    provider = responder.model_provider
    if (adapter := (provider.model_key or (None, None))[1]) is not None and _SEEN not in vars(
        provider.model
    ):
        vars(provider.model)[_SEEN] = True
        known = vars(responder).setdefault("fixserve_adapters", {})
        if known.setdefault(adapter, files := _files_in(adapter)) != files:
            known[adapter] = files
            empty_store(responder.prompt_cache)
            record(ID, "repaired", "emptied the prompt cache, as an adapter's files have changed")
    return wrapped(*args, **kwargs)


FIX = Fix(
    id=ID,
    symptom="An adapter that was trained further answers from the cache of its earlier weights.",
    remedy="Empties the prompt cache when an adapter is loaded again with other files.",
    wraps=(Wrap(f"{RESPONDER}._tokenize", _tokenize),),
)
