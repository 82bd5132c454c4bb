"""A model that would answer otherwise in a batch, or from a cache, is served without them."""

import threading
from functools import partial
from typing import Any

from fixserve import Fix, Wrap
from fixserve.events import set_note
from fixserve_patches.mlx_lm.upstream import RESPONDER, SERVER, Wrapped, caches, on_store
from fixserve_patches.mlx_shared.probe import Probe

ID = "mlx-lm.batch-probe"

_FINDINGS = "_fixserve_probed"

_serving = threading.local()


def _load(wrapped: Wrapped, provider: Any, /, *args: Any, **kwargs: Any) -> Any:
    loaded = wrapped(*args, **kwargs)
    if _FINDINGS not in vars(provider.model):
        new_cache = partial(caches.make_prompt_cache, provider.model)
        probe = Probe(provider.model, new_cache, provider.tokenizer, provider.is_distributed)
        is_batchable = provider.is_batchable and provider.draft_model is None
        cut_flaw = probe.flaw_when_cut()
        batch_flaw = probe.flaw_in_a_batch() if is_batchable and not cut_flaw else ""
        vars(provider.model)[_FINDINGS] = cut_flaw
        provider.is_batchable = is_batchable and not (cut_flaw or batch_flaw)
        set_note(ID, _note(cut_flaw, batch_flaw))
    return loaded


def _note(cut_flaw: str, batch_flaw: str) -> str:
    if cut_flaw:
        return f"Serves one request at a time, with no prompt cache, because {cut_flaw}."
    return f"Serves one request at a time, because {batch_flaw}." if batch_flaw else ""


def _tokenize(wrapped: Wrapped, responder: Any, /, *args: Any, **kwargs: Any) -> Any:
    _serving.cold = bool(vars(responder.model_provider.model).get(_FINDINGS))
    return wrapped(*args, **kwargs)


def _fetch(wrapped: Wrapped, _: Any, /, model: Any, tokens: Any) -> Any:
    return (None, tokens) if getattr(_serving, "cold", False) else wrapped(model, tokens)


def _store(wrapped: Wrapped, _: Any, /, *args: Any, **kwargs: Any) -> None:
    if not getattr(_serving, "cold", False):
        wrapped(*args, **kwargs)


FIX = Fix(
    id=ID,
    symptom="Some architectures give another answer beside a longer request, or fail in a batch.",
    remedy=(
        "Tries a few tokens as a model loads: alone, in parts, and in a batch. A model that "
        "differs is served one request at a time, and the status says why."
    ),
    wraps=(
        Wrap(f"{SERVER}:ModelProvider.load", _load),
        Wrap(f"{RESPONDER}._tokenize", _tokenize),
        *on_store("fetch_nearest_cache", _fetch),
        *on_store("insert_cache", _store),
    ),
)
