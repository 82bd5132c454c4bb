"""Says where things live in each mlx-vlm release. Importing this does not import MLX."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from fixserve import Namespace
from fixserve_patches.mlx.adapter import cache_shape
from fixserve_patches.mlx.adapter.core import Cache

NAME = "mlx-vlm"

# 0.5 brought prompt and generation stages, and a server that batches. 0.6 split the modules up.
ONE_STAGE = "<0.5"
STAGED = ">=0.5"
# These keep a batch for each set of sampling settings, and can pick greedy tokens from raw logits.
GROUPED = ">=0.7.12"
ONE_BATCH = ">=0.5,<0.7.12"
# These choose which waiting prompts are read together, and plan several checkpoints for each.
WITH_ADMISSION = ">=0.8.6"

OLD_GENERATE = Namespace("mlx_vlm.generate", ONE_STAGE)
GENERATE = Namespace("mlx_vlm.generate.ar", STAGED)
CACHE = Namespace("mlx_vlm.models.cache")
UTILS = Namespace("mlx_vlm.utils")
PROMPTS = Namespace("mlx_vlm.prompt_utils")
SERVER = "mlx_vlm.server"
WRITE_POSITION = CACHE.seam(cache_shape.WRITE_POSITION)
API_KEY_VARIABLE = "MLX_VLM_SERVER_API_KEY"
ISSUES = "https://github.com/Blaizzy/mlx-vlm/issues"
REPORT = f"{ISSUES}/911"


def new_cache(model: object) -> Cache:
    """Return an empty KV cache for a language model."""
    cache: Cache = import_module(CACHE.path).make_prompt_cache(model)
    return cache


@contextmanager
def state_kept(model: Any) -> Iterator[None]:
    """Undo what a trial run leaves on the model.

    Models with positions in three dimensions keep those of the last prompt on themselves.
    """
    items = dict(model)
    attributes = dict(vars(model))
    try:
        yield
    finally:
        for held, before in ((model, items), (vars(model), attributes)):
            dict.clear(held)
            dict.update(held, before)  # a module has an `update` of its own


def loaded_model() -> str | None:
    """Return the name of the loaded model that generates text, or None."""
    name: str | None = getattr(sys.modules[SERVER], "model_cache", {}).get("model_path")
    return name


def loaded_generator() -> object:
    """Return the response generator of the model that generates text, or None."""
    return getattr(sys.modules[SERVER], "model_cache", {}).get("response_generator")


def configured_context() -> int | None:
    """Return the context that --max-kv-size allows, in the releases that refuse a longer one."""
    ask = getattr(sys.modules[SERVER], "get_configured_context_limit", lambda: None)
    limit: int | None = ask()
    return limit


def runtime() -> object:
    """Return the object that holds the server's settings, or None in a release that has none."""
    return getattr(sys.modules.get(f"{SERVER}.runtime"), "runtime", None)


def has_ranks() -> bool:
    """Return whether this process is one of the ranks of a cluster."""
    return getattr(runtime(), "distributed_worker", None) is not None


def tokenizer_of(processor: Any) -> Any:
    """Return a processor's tokenizer. The processor of a text model is the tokenizer itself."""
    return getattr(processor, "tokenizer", processor)


def drafts_outside_batches(owner: Any) -> bool:
    """Return whether the server runs its draft in a loop of its own, as 0.6 does but for MTP."""
    return hasattr(owner, "_run_speculative") and owner.draft_kind != "mtp"
