"""Counts the operations that MLX has yet to run, and the memory that caches keep alive."""

import gc
import io
from importlib import import_module
from typing import Any

from fixserve_compat.mlx_lm.inside.driver import Host, cache_module, load, some_characters

MOST_PENDING = 300


def _arrays(value: Any) -> list[Any]:
    import mlx.core as mx

    if isinstance(value, (list, tuple)):
        return [array for item in value for array in _arrays(item)]
    if isinstance(value, mx.array):
        return [value]
    return _arrays(list(vars(value).values())) if hasattr(value, "__dict__") else []


def pending_nodes(value: Any) -> int:
    """Return how many operations the arrays in `value` still wait for."""
    import mlx.core as mx

    graph = io.StringIO()
    mx.export_to_dot(graph, *_arrays(value))
    return graph.getvalue().count("shape=rectangle")


def most_pending(folder: str, steps: int, path: str) -> int:
    """Return the most pending operations over the last steps of a reply.

    They are counted in each layer's cache, and in the tokens that processors see.
    """
    import mlx.core as mx

    model = load(folder)
    prompt = some_characters(9)
    seen: list[Any] = []

    def ignore_tokens(tokens: Any, logits: Any) -> Any:
        seen[:] = [tokens]
        return logits

    if path == "batch":
        host = Host(model)
        host.insert(prompt, steps + 9, logits_processors=[ignore_tokens])
        step = host.step
    else:
        generation = import_module("mlx_lm.generate")
        if path == "draft":
            models = [model, model]
            generate = generation.speculative_generate_step
        else:
            models = [model]
            generate = generation.generate_step
        cache = [layer for each in models for layer in cache_module().make_prompt_cache(each)]
        options = {"prompt_cache": cache, "logits_processors": [ignore_tokens]}
        step = generate(mx.array(prompt), *models, max_tokens=steps + 9, **options).__next__
    counts: list[int] = []
    for number in range(steps):
        step()
        if number >= steps - 20:
            held = host.live_cache() if path == "batch" else cache
            counts += map(pending_nodes, (*held, seen))
    return max(counts)


def bytes_of_a_finished_row(folder: str) -> list[int]:
    """Return the bytes that one row's cache says it holds, and those that dropping it frees."""
    import mlx.core as mx

    host = Host(load(folder))
    uids = [host.insert(some_characters(300, row), 2) for row in range(8)]
    host.finish()
    cache = host.caches[uids[0]]
    declared = sum(array.nbytes for array in _arrays(cache))
    del host
    sizes = []
    for _ in range(2):
        gc.collect()
        mx.synchronize()
        sizes.append(mx.get_active_memory())
        cache.clear()
    return [declared, sizes[0] - sizes[1]]
