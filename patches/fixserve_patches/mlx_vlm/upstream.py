"""Where things live in each mlx-vlm release. Importing this does not import MLX."""

import sys
from importlib import import_module
from typing import Any

from fixserve import Wrap
from fixserve_patches.lazy import Wrapped as Wrapped
from fixserve_patches.mlx_shared.core import generated_in as generated_in
from fixserve_patches.mlx_shared.core import mx as mx

NAME = "mlx-vlm"

# 0.5 brought prompt and generation stages, and a server that batches. 0.6 split the modules up.
ONE_STAGE = "<0.5"
STAGED = ">=0.5"
# These keep a batch for each set of sampling settings, and can pick greedy tokens from raw logits.
GROUPED = ">=0.7.12"

OLD_GENERATE = "mlx_vlm.generate"
GENERATE = "mlx_vlm.generate.ar"
CACHE = "mlx_vlm.models.cache"
SERVER = "mlx_vlm.server"
RESPONDER = f"{SERVER}.generation:ResponseGenerator"
API_KEY_VARIABLE = "MLX_VLM_SERVER_API_KEY"
REPORT = "https://github.com/Blaizzy/mlx-vlm/issues/911"


def before_stages(target: str, wrapper: Wrapped, *parameters: str) -> Wrap:
    return Wrap(target, wrapper, parameters=parameters, versions=ONE_STAGE)


def on_generate(name: str, wrapper: Wrapped, *parameters: str) -> tuple[Wrap, Wrap]:
    """Wrap a name of the module that holds the token generators."""
    return (
        Wrap(f"{OLD_GENERATE}:{name}", wrapper, parameters=parameters, versions=ONE_STAGE),
        Wrap(f"{GENERATE}:{name}", wrapper, parameters=parameters, versions=STAGED),
    )


def on_batch_steps(wrapper: Wrapped) -> tuple[Wrap, ...]:
    """Wrap each method by which a BatchGenerator hands out tokens. One may call another."""
    return (
        *on_generate("BatchGenerator.next", wrapper),
        Wrap(f"{GENERATE}:BatchGenerator.decode_step", wrapper, versions=">=0.8"),
    )


def on_get_model(wrapper: Wrapped) -> tuple[Wrap, Wrap]:
    """Wrap the function by which every route gets its model, and loads it if need be."""
    parameters = ("model_path", "adapter_path")
    return (
        Wrap(f"{SERVER}:get_cached_model", wrapper, parameters=parameters, versions=ONE_STAGE),
        Wrap(f"{SERVER}.app:get_cached_model", wrapper, parameters=parameters, versions=STAGED),
    )


def new_cache(model: Any) -> list[Any]:
    cache: list[Any] = import_module(CACHE).make_prompt_cache(model)
    return cache


def has_ranks() -> bool:
    runtime = getattr(sys.modules.get(f"{SERVER}.runtime"), "runtime", None)
    return getattr(runtime, "distributed_worker", None) is not None


def is_staged(generator: Any) -> bool:
    return hasattr(generator, "_generation_batch")


def open_uids(generator: Any) -> set[int]:
    """The sequences that a generator still has to serve."""
    if is_staged(generator):
        batches = (generator._prompt_batch, generator._generation_batch)
    else:
        batches = (generator.active_batch, None)
    waiting = {sequence[0] for sequence in generator.unprocessed_prompts}
    return waiting.union(*(batch.uids for batch in batches if batch is not None))


def one_each(name: str, values: Any, prompts: Any) -> list[Any]:
    """An argument of `insert` that has an item for each prompt."""
    if values is not None and len(values) != len(prompts):
        raise ValueError(f"{name} needs an item for each of the {len(prompts)} prompts, or None.")
    return [None] * len(prompts) if values is None else list(values)
