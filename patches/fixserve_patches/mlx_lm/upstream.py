"""Where things live in each mlx-lm release. Importing this does not import MLX."""

from typing import Any

from fixserve import Wrap
from fixserve_patches.lazy import LazyModule
from fixserve_patches.lazy import Wrapped as Wrapped
from fixserve_patches.mlx_shared.core import Cache as Cache
from fixserve_patches.mlx_shared.core import generated_in as generated_in
from fixserve_patches.mlx_shared.core import mx as mx

# 0.31.2 replaced the one-stage batch generator with prompt and generation stages.
ONE_STAGE = "<0.31.2"
STAGED = ">=0.31.2"

GENERATE = "mlx_lm.generate"
CACHE = "mlx_lm.models.cache"
SERVER = "mlx_lm.server"
HANDLER = f"{SERVER}:APIHandler"
RESPONDER = f"{SERVER}:ResponseGenerator"

# The attribute of an LRUPromptCache under which its checkpoints live.
CHECKPOINTS = "_fixserve_checkpoints"

# The exit status of a rank that is to be started again with the others.
OUT_OF_STEP = 75


caches: Any = LazyModule(CACHE)
generation: Any = LazyModule(GENERATE)


def issue(number: int) -> str:
    return f"https://github.com/ml-explore/mlx-lm/issues/{number}"


def on_store(method: str, wrapper: Wrapped) -> tuple[Wrap, Wrap]:
    """Wrap a method of LRUPromptCache, the store of prompt caches."""
    parameters = ("model", "tokens")
    return (
        Wrap(
            f"{SERVER}:LRUPromptCache.{method}", wrapper, parameters=parameters, versions=ONE_STAGE
        ),
        Wrap(f"{CACHE}:LRUPromptCache.{method}", wrapper, parameters=parameters, versions=STAGED),
    )


def on_single_path(wrapper: Wrapped) -> tuple[Wrap, Wrap]:
    """Wrap both token generators that serve one sequence. They take the prompt first."""
    parameters = ("prompt", "model", "sampler", "logits_processors", "prompt_cache")
    return (
        Wrap(f"{GENERATE}:generate_step", wrapper, parameters=parameters),
        Wrap(f"{GENERATE}:speculative_generate_step", wrapper, parameters=parameters),
    )


def on_extract(wrapper: Wrapped) -> tuple[Wrap, ...]:
    """Wrap each method that takes one row's cache out of a batch."""
    batches = {"Batch": ONE_STAGE, "PromptProcessingBatch": STAGED, "GenerationBatch": STAGED}
    return tuple(
        Wrap(f"{GENERATE}:{batch}.extract_cache", wrapper, versions=versions)
        for batch, versions in batches.items()
    )


def cache_length(model: Any) -> int:
    """How many entries its cache has. Layers that share another's rows have none."""
    return len(caches.make_prompt_cache(model))


def empty_store(store: Any) -> None:
    if checkpoints := getattr(store, CHECKPOINTS, None):
        checkpoints.clear()
    if hasattr(store, "trim_to"):
        store.trim_to(n_sequences=0)
    else:
        store.__init__(store.max_size)


def prompt_of(tokenized: Any) -> Any:
    """The tokens in what `ResponseGenerator._tokenize` returned."""
    return tokenized[0] if isinstance(tokenized, tuple) else tokenized
