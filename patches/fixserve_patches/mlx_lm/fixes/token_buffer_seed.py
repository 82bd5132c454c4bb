"""Logits processors see the whole conversation, cached or not."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import wrapt

from fixserve import Fix, record
from fixserve_patches.features.checks import default_penalty_window
from fixserve_patches.features.mlx.adapter.core import Array, Cache, Processor, as_list
from fixserve_patches.features.mlx.processors import Seed
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.mlx_lm.adapter import history
from fixserve_patches.mlx_lm.adapter.generation import alone, extracting_row
from fixserve_patches.mlx_lm.adapter.rows import Row, entering
from fixserve_patches.mlx_lm.adapter.server import with_job
from fixserve_patches.mlx_lm.adapter.store import Entry, found
from fixserve_patches.mlx_lm.adapter.upstream import CACHE

ID = "mlx-lm.token-buffer-seed"
_TRIMMED = ("", "Rotating", "Quantized", "Chunked", "Concatenate")
_UNKNOWN = (
    "a cache came without its tokens, so penalties see only the new ones; pass all_tokens, or "
    "call fixserve_patches.mlx_lm.remember_tokens(cache, tokens)"
)


class _Carrier(list[Any]):
    """A list that upstream keeps with its row, used to carry the tokens that came before it."""

    def __init__(self, items: Sequence[Any], before: list[int] | None) -> None:
        super().__init__(items)
        self.before = before


def _seeded(
    processors: list[Processor] | None, before: list[int] | None, prompt: list[int]
) -> list[Processor] | None:
    if not processors:
        return processors
    if before is None:
        record(ID, "warned", _UNKNOWN, once=True)
    seed = Seed((before or []) + prompt, ID)
    # A proxy, because hosts look for their own processors by type and call their methods.
    return [wrapt.FunctionWrapper(processor, seed.call) for processor in processors]


def _seed_row(row: Row) -> None:
    if row.all_tokens is not None and len(row.all_tokens):
        return
    before = history.recall_tokens(row.cache)
    if before != []:
        row.processors = _seeded(row.processors, before, row.tokens)
        if row.staged:
            row.all_tokens = _Carrier([], before)
        else:
            row.processors = _Carrier(row.processors or [], before)


def _extract_cache(wrapped: Wrapped[Cache], batch: Any, /, idx: int) -> Cache:
    cache, tokens = wrapped(idx), batch.tokens[idx]
    carrier = tokens if isinstance(tokens, list) else batch.logits_processors[idx]
    if (before := getattr(carrier, "before", [])) is not None:
        history.remember_tokens(cache, before + as_list(tokens))
    return cache


def _generate(
    wrapped: Wrapped[object], _: None, /, prompt: Array, *args: object, **kwargs: Any
) -> object:
    cache, processors = kwargs.get("prompt_cache"), kwargs.get("logits_processors")
    before = history.recall_tokens(cache)
    if processors:
        kwargs["logits_processors"] = _seeded(processors, before, as_list(prompt))
        if kwargs.get("num_draft_tokens") == 0:
            # With no draft token upstream forgets the output too. One changes no answer.
            kwargs["num_draft_tokens"] = 1
    steps = wrapped(prompt, *args, **kwargs)
    if cache is None or before is None or len(prompt) == 0:
        return steps
    return _remembering(steps, cache, before + as_list(prompt), len(prompt))


def _remembering(steps: Any, cache: Cache, tokens: list[int], new: int) -> Iterator[Any]:
    left_out = len(tokens) - new - (history.length_of(cache) or 0)
    drafted = False
    try:
        with closing(steps):
            for step in steps:
                tokens.append(int(step[0]))
                drafted = len(step) > 2
                yield step
    except GeneratorExit:
        pass
    length = history.length_of(cache)
    held = len(tokens) if length is None else length + left_out
    # Speculative decoding may stop before it has fed the last token to the model.
    if held == len(tokens) or (drafted and held == len(tokens) - 1):
        history.remember_tokens(cache, tokens[:held])


def _remember(entry: Entry) -> None:
    # The server's key has stand-ins for image tokens, so prefer the prompt that it was made from.
    prompt = entry.job.prompt if entry.job else []
    known = (prompt if len(prompt) == len(entry.tokens) else entry.tokens)[: entry.held]
    if isinstance(entry.cache, list) and all(isinstance(t, int) and t >= 0 for t in known):
        history.remember_tokens(entry.cache, known)


FIX = Fix(
    id=ID,
    symptom="Penalties forget cached tokens, so a cache hit changes the answer.",
    remedy=(
        "Shows logits processors the whole conversation, on the batch, single and draft paths. "
        "A cache remembers its tokens, so hosts that pass no all_tokens are covered too. "
        "The penalty_window setting gives the server a default window."
    ),
    links=("https://github.com/jundot/omlx/issues/960",),
    request_hooks=(default_penalty_window,),
    wraps=(
        with_job,
        found(_remember),
        entering(_seed_row),
        *alone(_generate),
        extracting_row(_extract_cache),
        *(CACHE.wrap(f"{kind}KVCache.trim", history.trim) for kind in _TRIMMED),
    ),
)
