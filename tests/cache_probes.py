"""Runs in mlx-lm's Python, for the tests of its caches."""

import gc
from importlib import import_module

from fixserve_compat.mlx_lm.inside.driver import (
    cache_module,
    load,
    new_store,
    prefilled,
    some_characters,
)

# MLX keeps a source that is up to 16 KiB larger than its slice, for each of a few arrays.
SLACK = 8 * 2**14


def checkpoint_bytes(folder):
    import mlx.core as mx

    model = load(folder)
    # This can be imported only once mlx-lm is patched.
    cache_parts = import_module("fixserve_patches.mlx_lm.adapter.cache_parts")
    cache = prefilled(model, some_characters(1500))
    mx.eval([layer.state for layer in cache])
    saved = cache_parts.save_checkpoint(cache)
    del cache
    sizes = []
    for _ in range(2):
        gc.collect()
        mx.synchronize()
        sizes.append(mx.get_active_memory())
        saved.state.clear()
    return [saved.nbytes, sizes[0] - sizes[1]]


def spoil_llama(flaw):
    llama = import_module("mlx_lm.models.llama")
    if flaw == "padding is not masked":
        llama.create_attention_mask = lambda h, *_, **__: "causal" if h.shape[1] > 1 else None
    if flaw == "state outside the cache":
        forward = llama.MLP.__call__
        llama.MLP.__call__ = lambda self, x: forward(self, x.cumsum(axis=1))


def left_after_own_trim():
    """Return the tokens left to prefill, with a model's own cache class and with a host's."""
    import mlx.core as mx

    left = []
    for module in ("mlx_lm.models.next_month", "a_host"):
        layer = type("OwnCache", (cache_module().KVCache,), {"__module__": module})()
        layer.update_and_fetch(*[mx.zeros((1, 1, 8, 4))] * 2)
        store = new_store()
        store.insert_cache("model", list(range(8)), [layer])
        left.append(len(store.fetch_nearest_cache("model", [0, 1, 2, 3, 4, 9])[1]))
    return left
