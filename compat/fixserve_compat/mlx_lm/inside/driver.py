"""Drives `BatchGenerator` as a host does, and computes right answers without it."""

import random
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

Processor = Callable[[Any, Any], Any]


def load(folder: str) -> Any:
    return import_module("mlx_lm.utils").load_model(Path(folder))[0]


def cache_module() -> Any:
    """Return the module of cache classes.

    mlx-vlm has had its own copy of it since it stopped depending on mlx-lm.
    """
    return import_module(f"{'mlx_lm' if find_spec('mlx_lm') else 'mlx_vlm'}.models.cache")


def new_store() -> Any:
    return import_module("mlx_lm.server").LRUPromptCache()


def some_tokens(count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(100, 49000), k=count)


def some_characters(count: int, seed: int = 0) -> list[int]:
    """Return random tokens for the models whose tokens are characters."""
    return random.Random(seed).choices(range(4, 128), k=count)


def prefilled(model: Any, tokens: Sequence[int]) -> list[Any]:
    """Return a new KV cache that holds these tokens."""
    import mlx.core as mx

    cache: list[Any] = cache_module().make_prompt_cache(model)
    model(mx.array([tokens]), cache=cache)
    return cache


def alone(
    model: Any,
    prompt: Sequence[int],
    count: int,
    processors: Sequence[Processor] = (),
    sampler: Callable[[Any], Any] | None = None,
) -> list[int]:
    """Return the tokens of a cold run of one sequence, through nothing that fixserve wraps."""
    import mlx.core as mx

    cache = cache_module().make_prompt_cache(model)
    tokens = list(prompt)
    unread = list(prompt)
    for _ in range(count):
        if len(unread) > 1:
            model(mx.array([unread[:-1]]), cache=cache)
        logits = model(mx.array([unread[-1:]]), cache=cache)[:, -1]
        for processor in processors:
            logits = processor(mx.array(tokens), logits)
        token = sampler(logits) if sampler else mx.argmax(logits)
        unread = [int(token.item().real)]
        tokens += unread
    return tokens[len(prompt) :]


class Host:
    """Gives one interface to the batch generators of every release."""

    def __init__(self, model: Any, **options: Any) -> None:
        self.generator = import_module("mlx_lm.generate").BatchGenerator(model, **options)
        self.staged = hasattr(self.generator, "insert_segments")
        self.output: dict[int, list[int]] = {}
        self.caches: dict[int, list[Any]] = {}
        self.open: set[int] = set()

    def insert(self, prompt: Any, count: int, **per_row: Any) -> int:
        options = {name: [value] for name, value in per_row.items()}
        uid: int = self.generator.insert([prompt], [count], **options)[0]
        self.output[uid] = []
        self.open.add(uid)
        return uid

    def step(self) -> None:
        responses = self.generator.next()
        if self.staged:
            responses = responses[1]  # The first list has the progress of the prefills.
        for response in responses:
            response.logprobs[response.token].item()  # The server reads this for each token.
            self.output[response.uid].append(response.token)
            if response.finish_reason:
                self.caches[response.uid] = response.prompt_cache
                self.open.remove(response.uid)

    def live_cache(self) -> list[Any]:
        """Return the KV cache of the batch that is generating."""
        if self.staged:
            return list(self.generator._generation_batch.prompt_cache)
        return list(self.generator.active_batch.cache)

    def cancel(self, uid: int) -> None:
        self.generator.remove([uid])
        self.open.remove(uid)

    def finish(self) -> None:
        for _ in range(10_000):
            if not self.open:
                return
            self.step()
        raise RuntimeError("a sequence never finished")
