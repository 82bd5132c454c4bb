"""Says where things live in each mlx-lm release. Importing this does not import MLX."""

from typing import Any

from fixserve import Namespace
from fixserve.upstream import LazyModule
from fixserve_patches.mlx.adapter.core import Cache, Model

NAME = "mlx-lm"

# 0.31.2 replaced the one-stage batch generator with prompt and generation stages.
ONE_STAGE = "<0.31.2"
STAGED = ">=0.31.2"

# The releases without --prefill-step-size use this, and the others default to it.
DEFAULT_PREFILL_STEP = 2048

GENERATE = Namespace("mlx_lm.generate")
CACHE = Namespace("mlx_lm.models.cache")
SAMPLING = Namespace("mlx_lm.sample_utils")
UTILS = Namespace("mlx_lm.utils")
SERVER = Namespace("mlx_lm.server")
HANDLER = SERVER / "APIHandler"
RESPONSE_GENERATOR = SERVER / "ResponseGenerator"

caches: Any = LazyModule(CACHE.path)
generation: Any = LazyModule(GENERATE.path)


def issue(number: int) -> str:
    """Return the address of an issue in mlx-lm's tracker."""
    return f"https://github.com/ml-explore/mlx-lm/issues/{number}"


def new_cache(*models: Model | None, max_size: int | None = None) -> Cache:
    """Return an empty KV cache for a model, or the joint one for a model and its draft."""
    parts = (caches.make_prompt_cache(model, max_size) for model in models if model is not None)
    return [layer for part in parts for layer in part]
