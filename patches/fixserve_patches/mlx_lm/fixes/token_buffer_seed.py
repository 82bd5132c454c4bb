"""Penalties forget cached tokens, so a cache hit changes the answer.

Shows logits processors the whole conversation, on the batch, single and draft paths. A cache
remembers its tokens, so hosts that pass no all_tokens are covered too. The penalty_window setting
gives the server a default window.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import Any

from fixserve import ModuleFix, Proceed
from fixserve_patches.mlx.adapter.core import Array, Cache, Processors, as_list
from fixserve_patches.mlx.processors import Seed, Seeded
from fixserve_patches.mlx_lm.adapter import generation, history, rows, server, store, upstream
from fixserve_patches.shared.checks.penalties import default_penalty_window

_TRIMMABLE_CLASSES = (
    "KVCache",
    "RotatingKVCache",
    "QuantizedKVCache",
    "ChunkedKVCache",
    "ConcatenateKVCache",
)
FIX = ModuleFix(
    __name__,
    links=["https://github.com/jundot/omlx/issues/960"],
    request_hooks=[default_penalty_window],
    wraps=[
        server.with_job,
        *(upstream.CACHE.wrap(f"{name}.trim", history.trim) for name in _TRIMMABLE_CLASSES),
    ],
)

_UNKNOWN_TOKENS = (
    "a cache came without its tokens, so penalties see only the new ones; pass all_tokens, or "
    "call fixserve_patches.mlx_lm.remember_tokens(cache, tokens)"
)


class _Carrier(list[Any]):
    """A list that upstream keeps with its row, used to carry the tokens that came before it.

    `before` is None if those are not known.
    """

    def __init__(self, items: Sequence[Any], before: list[int] | None) -> None:
        super().__init__(items)
        self.before = before


def _seeded(processors: Processors, before: list[int] | None, prompt: list[int]) -> Processors:
    """Return processors that see the cached tokens `before` the prompt, and all of the prompt."""
    # oMLX's fix has seeded its processors, and LM Studio's penalty keeps a history of its own.
    if any(type(each) is Seeded or hasattr(each, "token_history") for each in processors or ()):
        return processors
    if processors and before is None:
        FIX.record("warned", _UNKNOWN_TOKENS, once=True)
    return Seed((before or []) + prompt, FIX.id).applied_to(processors)


@FIX.at(rows.entering)
def _seed_row(row: rows.Row) -> None:
    if row.all_tokens is not None and len(row.all_tokens) > 0:
        return
    before = history.recall_tokens(row.cache)
    if before == []:
        return
    row.processors = _seeded(row.processors, before, row.tokens)
    if row.staged:
        row.all_tokens = _Carrier([], before)
    else:
        row.processors = _Carrier(row.processors or [], before)


@FIX.after(generation.extracting_row)
def _remember_row(result: Cache, batch: Any, /, idx: int) -> None:
    tokens = batch.tokens[idx]
    # A one-stage batch keeps its tokens in an array, so there the processors are the carrier.
    carrier = tokens if isinstance(tokens, list) else batch.logits_processors[idx]
    before = carrier.before if isinstance(carrier, _Carrier) else []
    if before is not None:
        history.remember_tokens(result, before + as_list(tokens))


@FIX.around(*generation.ALONE)
def _seed_sequence(proceed: Proceed[object], /, prompt: Array, **options: Any) -> object:
    cache = options.get("prompt_cache")
    processors = options.get("logits_processors")
    before = history.recall_tokens(cache)
    if processors:
        options["logits_processors"] = _seeded(processors, before, as_list(prompt))
        if options.get("num_draft_tokens") == 0:
            # With no draft token upstream forgets the output too. One changes no answer.
            options["num_draft_tokens"] = 1
    steps = proceed(**options)
    if cache is None or before is None or len(prompt) == 0:
        return steps
    return _remembering(steps, cache, before, as_list(prompt))


def _remembering(steps: Any, cache: Cache, before: list[int], prompt: list[int]) -> Iterator[Any]:
    """Yield upstream's steps, and at their end or closing record which tokens the cache holds."""
    tokens = before + prompt
    # A sparse prefill leaves some of the conversation's tokens out of the cache.
    left_out = len(before) - (history.length_of(cache) or 0)
    is_speculative = False
    with suppress(GeneratorExit), closing(steps):
        for step in steps:
            tokens.append(int(step[0]))
            is_speculative = len(step) > 2
            yield step
    length = history.length_of(cache)
    held = len(tokens) if length is None else length + left_out
    # Speculative decoding may stop before it has fed the last token to the model.
    if held == len(tokens) or (is_speculative and held == len(tokens) - 1):
        history.remember_tokens(cache, tokens[:held])


@FIX.at(store.found)
def _remember_hit(entry: store.Entry) -> None:
    if not isinstance(entry.cache, list):
        return
    tokens = entry.tokens
    # The server's key has stand-ins for image tokens, so prefer the prompt that it was made from.
    if entry.job and len(entry.job.prompt) == len(tokens):
        tokens = entry.job.prompt
    cached = tokens[: entry.held]
    # A host's key may hold other things than token ids.
    if set(map(type, cached)) <= {int} and min(cached, default=0) >= 0:
        history.remember_tokens(entry.cache, cached)
