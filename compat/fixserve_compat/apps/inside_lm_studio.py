"""Drives LM Studio's engine in its own process, as the app does, and injects faults into it."""

import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from itertools import count
from pathlib import Path
from threading import Event
from typing import Any

from fixserve_compat.mlx_lm.inside import metal
from fixserve_compat.mlx_lm.inside.faults import MARKER, OUT_OF_MEMORY

# The bits of the number -10.0, which is what a stale buffer of logits may hold.
_CORRUPT_TOKEN = 0xC1200000
# A request with this value gets that token. Greedy sampling does not read it.
_CORRUPTING_TOP_K = 77
_TURN_TOKENS = 24


class Engine:
    """The engine with one model, which serves so many requests at a time."""

    def __init__(self, folder: str, slots: int) -> None:
        os.environ["HOME"] = os.getcwd()
        self._api: Any = import_module("mlx_engine")
        self._ids = count()
        self.kit = self._api.load_model(folder, max_seq_nums=slots, max_kv_size=16384)

    def ask(self, prompt: list[int], tokens: int, begun: Event | None = None, **more: Any) -> Any:
        """Return the reply's tokens, or the name of its error."""
        reply: list[int] = []
        options = {"max_tokens": tokens, "temp": 0, "repetition_penalty": 1.1, **more}
        try:
            for result in self._api.create_generator(
                self.kit, prompt, request_id=f"r{next(self._ids)}", **options
            ):
                reply += (token.id for token in result.tokens)
                if begun:
                    begun.set()
        except Exception as error:
            return type(error).__name__
        return reply


def _prompt(seed: int, length: int = 40) -> list[int]:
    return [1000 + (seed * 7919 + index * index) % 20000 for index in range(length)]


def _inject(fault: str) -> None:
    """Inject a fault that strikes whenever a prompt holds the marker."""
    import mlx.core as mx

    nn: Any = import_module("mlx.nn")
    generate: Any = import_module("mlx_engine.generate")
    embed = nn.Embedding.__call__
    norm = nn.RMSNorm.__call__
    create_sampler = generate.create_sampler
    norms_left = 0

    def faulty_embed(self: Any, ids: Any) -> Any:
        nonlocal norms_left
        time.sleep(0.01)  # so that the requests are sure to overlap
        marked = ids == MARKER
        if fault in ("exception", "memory") and marked.any().item():
            norms_left = 4
        return mx.where(marked[..., None] & (fault == "nan"), mx.nan, embed(self, ids))

    def faulty_norm(self: Any, hidden: Any) -> Any:
        """Raise between two layers, so that only some have taken the tokens."""
        nonlocal norms_left
        norms_left -= 1
        if norms_left == 0:
            raise RuntimeError(OUT_OF_MEMORY if fault == "memory" else "injected failure")
        return norm(self, hidden)

    def faulty_sampler(*settings: Any) -> Any:
        sampler = create_sampler(*settings)
        calls = count()
        if fault != "token" or settings[-1] != _CORRUPTING_TOP_K:
            return sampler
        corrupt = [_CORRUPT_TOKEN]
        return lambda scores: mx.array(corrupt, mx.uint32) if next(calls) == 2 else sampler(scores)

    nn.Embedding.__call__ = faulty_embed
    nn.RMSNorm.__call__ = faulty_norm
    generate.create_sampler = faulty_sampler


def _answers_alone(folder: str, slots: int, requests: list[tuple[list[int], int]]) -> list[Any]:
    engine = Engine(folder, slots)
    return [engine.ask(*request) for request in requests]


def one_bad_request(folder: str, fault: str) -> dict[str, Any]:
    """Send a bad request while two others are being answered, and a fourth after them."""
    requests = [(_prompt(1), 60), (_prompt(2), 60), (_prompt(3), 8)]
    right = _answers_alone(folder, 4, requests)
    engine = Engine(folder, 4)
    begun = [Event(), Event()]
    _inject(fault)
    pool = ThreadPoolExecutor(3)
    others = [
        pool.submit(engine.ask, *pair, event) for pair, event in zip(requests, begun, strict=False)
    ]
    for event in begun:
        event.wait(60)
    bad = pool.submit(engine.ask, [*_prompt(4), MARKER, 5], 8, top_k=_CORRUPTING_TOP_K)
    seen = {"neighbours": [other.result(120) for other in others], "bad": _unless_hung(bad)}
    return {**seen, "next": _unless_hung(pool.submit(engine.ask, *requests[2])), "right": right}


def _unless_hung(reply: Any) -> Any:
    """Return the result of a future, or "no answer"."""
    try:
        return reply.result(20)
    except TimeoutError:
        return "no answer"


def after_a_failed_turn(folder: str, fault: str) -> dict[str, Any]:
    """Fail a turn of the sequential kit, and send its conversation again without the cause."""
    start = _prompt(1)
    again = start + _prompt(2)
    right = _answers_alone(folder, 1, [(again, 8)])[0]
    engine = Engine(folder, 1)
    _inject(fault)
    engine.ask(start, 1)
    bad = engine.ask([*again, MARKER, *_prompt(3, 20)], 8, top_k=_CORRUPTING_TOP_K)
    return {"bad": bad, "next": engine.ask(again, 8), "right": right}


def when_metal_fails(folder: str, slots: int, error: str) -> dict[str, Any]:
    """Send a turn of 700 new tokens after one of 300. Past token 400, steps over 256 fail."""
    first = _prompt(1, 300)
    metal.inject()
    metal.Plan(error, times=0).write(Path())
    engine = Engine(folder, slots)
    second = [*first, *engine.ask(first, 1), *_prompt(2, 700)]
    right = _answers_alone(folder, slots, [(second, 8)])[0]
    metal.Plan(error, largest=256, beyond=400).write(Path())
    reply = _unless_hung(ThreadPoolExecutor().submit(engine.ask, second, 8))
    return {"next": reply, "right": right, **_counts_of_steps()}


def when_metal_fails_in_a_reply(folder: str, error: str) -> dict[str, Any]:
    """Fail a sampled reply of the sequential kit twice, and another one for good."""
    prompt = _prompt(1, 300)
    sampling: dict[str, Any] = {"temp": 1.0, "seed": 7}
    metal.inject()
    metal.Plan(error, times=0).write(Path())
    right = Engine(folder, 1).ask(prompt, 12, **sampling)
    engine = Engine(folder, 1)
    metal.Plan(error, beyond=len(prompt) + 6, times=2).write(Path())
    seen = {"next": engine.ask(prompt, 12, **sampling), "right": right, **_counts_of_steps()}
    metal.Plan(error, beyond=len(prompt) + 6).write(Path())
    return seen | {"bad": engine.ask(prompt, 12)}


def _counts_of_steps() -> dict[str, int]:
    """Return how many tokens were computed since the latest plan, and how many steps failed."""
    steps = metal.steps_in(Path())
    computed = sum(step.tokens for step in steps if not step.has_failed)
    return {"computed": computed, "failures": sum(step.has_failed for step in steps)}


def _stored_layers() -> list[Any]:
    """Return every layer of a KV cache that the process holds."""
    gc.collect()
    kinds = ("KVCache", "RotatingKVCache")
    return [c for c in gc.get_objects() if type(c).__name__ in kinds and c.keys is not None]


def after_a_damaged_cache(folder: str) -> dict[str, Any]:
    """Go on from a cache with 8 rows whose offset counts all, as after a wrong `left_padding`."""
    import mlx.core as mx

    engine = Engine(folder, 4)
    following = [*_prompt(1), *engine.ask(_prompt(1), 8), *_prompt(2)]
    time.sleep(0.5)  # the cache is stored after the reply has ended
    for layer in _stored_layers():
        layer.keys = mx.zeros((*layer.keys.shape[:2], 8, layer.keys.shape[3]))
        layer.values = layer.keys
        mx.eval(layer.keys)
    seen = _unless_hung(ThreadPoolExecutor().submit(engine.ask, following, 8))
    return {"next": seen, "right": _answers_alone(folder, 4, [(following, 8)])[0]}


class _TokenCounter:
    """Counts how many tokens a request computes."""

    def __init__(self) -> None:
        self.tokens = 0
        nn: Any = import_module("mlx.nn")
        norm = nn.RMSNorm.__call__
        self._first: int | None = None

        def counted(layer: Any, hidden: Any) -> Any:
            self._first = self._first or id(layer)
            if id(layer) == self._first:
                self.tokens += hidden.shape[1]
            return norm(layer, hidden)

        nn.RMSNorm.__call__ = counted


def conversations(folder: str, slots: int, chats: int, is_reworded: bool) -> dict[str, Any]:
    """Send eight turns of each chat in turn, under one system prompt, then edit the last turn.

    A reply that `is_reworded` comes back in other tokens than it was generated in.
    """
    engine = Engine(folder, slots)
    counter = _TokenCounter()
    histories = [_prompt(0, 300) for _ in range(chats)]
    replies = []
    computed = []

    def ask(prompt: list[int]) -> list[int]:
        counter.tokens = 0
        replies.append(engine.ask(prompt, 6))
        computed.append(counter.tokens)
        return list(replies[-1])

    for turn in range(8):
        for chat, history in enumerate(histories):
            history += _prompt(10 * chat + turn + 1, _TURN_TOKENS)
            reply = ask(history)
            history += [*reply[:3], 5, 6] if is_reworded else reply
    time.sleep(0.5)
    wrapper = getattr(engine.kit, "cache_wrapper", None)
    live = {id(layer) for layer in getattr(wrapper, "cache", ())}
    rows = sum(_rows(layer, layer.offset) for layer in _stored_layers() if id(layer) not in live)
    layers = [layer for layer in _empty_cache(engine.kit.model) if hasattr(layer, "offset")]
    ask([*histories[0][:-12], *_prompt(99, 12)])
    copies = rows / sum(_rows(layer, len(history)) for layer in layers for history in histories)
    return {"copies": round(copies, 2), "replies": replies, "computed": computed}


def _rows(layer: Any, tokens: int) -> int:
    """Return how many rows a layer needs for so many tokens."""
    return min(tokens, getattr(layer, "max_size", tokens))


def _empty_cache(model: Any) -> Any:
    make = import_module("mlx_lm.models.cache").make_prompt_cache
    return make(getattr(model, "language_model", model))
