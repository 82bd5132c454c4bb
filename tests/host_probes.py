"""What a host program does with mlx-lm. These run inside the upstream's own Python."""

import copy
import importlib

from fixserve_compat.mlx_lm.inside.driver import (
    Host,
    alone,
    cache_module,
    load,
    prefilled,
    some_tokens,
)


def first_context(host, cache, rest):
    seen = []

    def spy(tokens, logits):
        seen.append(tokens.tolist())
        return logits

    host.insert(list(rest), 1, caches=cache, logits_processors=[spy])
    host.finish()
    return seen[0]


def contexts_by_origin(folder):
    import mlx.core as mx

    model = load(folder)
    tokens = list(range(100, 110))
    host = Host(model)
    from fixserve_patches.mlx_lm import remember_tokens

    def declared():
        cache = prefilled(model, tokens)
        remember_tokens(cache, tokens)
        return cache

    sparse = prefilled(model, tokens[::2])
    trimmed = declared()
    grown = declared()
    refilled = declared()
    remember_tokens(sparse, tokens)
    cache_module().trim_prompt_cache(trimmed, 4)
    cache_module().trim_prompt_cache(refilled, 2)
    for cache in (grown, refilled):
        model(mx.array([[1, 2]]), cache=cache)
    caches = {
        "unknown": prefilled(model, tokens),
        "copied": copy.deepcopy(declared()),
        "sparse": sparse,
        "trimmed": trimmed,
        "grown": grown,
        "refilled": refilled,
    }
    return {name: first_context(host, cache, [7]) for name, cache in caches.items()}


def insert_damaged(folder, with_tokens):
    model = load(folder)
    tokens = some_tokens(20)
    host = Host(model)
    cache = prefilled(model, tokens[:15])
    cache[0].offset = 9000
    neighbour = host.insert(list(tokens), 4)
    extra = {"all_tokens": tokens[:15]} if with_tokens else {}
    try:
        uid = host.insert(tokens[15:], 4, caches=cache, **extra)
    except ValueError as error:
        uid = None
        host.output[uid] = str(error)
    host.finish()
    return [host.output[uid], host.output[neighbour], alone(model, tokens, 4)]


def count_reads(folder):
    """Return how often 40 batched and 40 single tokens make Python wait for an array."""
    import mlx.core as mx

    model = load(folder)
    reads = []
    generate = importlib.import_module("mlx_lm.generate")

    def counted(real):
        def read(*args):
            reads.append(1)
            return real(*args)

        return read

    def sampler(logprobs):
        return mx.argmax(logprobs, axis=-1)

    for owner, name in (
        (mx, "eval"),
        (mx, "synchronize"),
        (mx.array, "item"),
        (mx.array, "tolist"),
    ):
        setattr(owner, name, counted(getattr(owner, name)))

    def reads_for(count):
        reads.clear()
        host = Host(model)
        host.insert([5, 6, 7], count)
        host.finish()
        list(generate.generate_step(mx.array([5, 6]), model, max_tokens=count, sampler=sampler))
        return len(reads)

    return reads_for(45) - reads_for(5)


def hosts_objects(folder):
    """Return what a host finds when it looks for its own sampler and processor in the batch."""
    import mlx.core as mx

    class Grammar:
        def __call__(self, tokens, logits):
            return logits

    def sampler(logprobs):
        return mx.argmax(logprobs, axis=-1)

    model = load(folder)
    host = Host(model)
    for _ in range(2):
        row = {"samplers": sampler, "logits_processors": [Grammar()]}
        host.insert([5], 9, caches=prefilled(model, [3, 4]), **row)
    host.step()
    batch = host.generator._generation_batch
    first, second = batch.samplers
    return [first is second, first == sampler, isinstance(batch.logits_processors[0][0], Grammar)]


def undo_everything():
    import mlx_lm.server

    def wrapped():
        modules = [importlib.import_module(f"mlx_lm.{name}") for name in ("generate", "server")]
        modules += [mlx_lm, cache_module()]
        owners = modules + [v for m in modules for v in vars(m).values() if isinstance(v, type)]
        return sum("FunctionWrapper" in type(v).__name__ for o in owners for v in vars(o).values())

    import fixserve

    before = wrapped()
    states = {fix["state"] for fix in fixserve.status()["servers"][0]["fixes"]}
    fixserve.deactivate()
    return [before, wrapped(), sorted(states)]


def put_first(folder):
    """Put a folder first on the path, so that its changed copy of the upstream is imported."""
    import sys

    sys.path.insert(0, folder)
