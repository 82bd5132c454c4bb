"""Where things live in each mlx-lm release. Importing this does not import MLX."""

from typing import Any

from fixserve import Namespace
from fixserve.upstream import LazyModule
from fixserve_patches.mlx.adapter.core import Cache, Model

NAME = "mlx-lm"

# 0.31.2 replaced the one-stage batch generator with prompt and generation stages.
ONE_STAGE = "<0.31.2"
STAGED = ">=0.31.2"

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
    return f"https://github.com/ml-explore/mlx-lm/issues/{number}"


def new_cache(*models: Model | None, max_size: int | None = None) -> Cache:
    """An empty one for a model, or the joint one for a model and its draft."""
    parts = (caches.make_prompt_cache(model, max_size) for model in models if model is not None)
    return [layer for part in parts for layer in part]
