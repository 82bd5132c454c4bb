"""Penalties forget cached tokens, so a cache hit changes the answer.

Shows logits processors the whole conversation, on the batch, single and draft paths. A cache
remembers its tokens, so hosts that pass no all_tokens are covered too. The penalty_window setting
gives the server a default window.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from fixserve import ModuleFix, Proceed
from fixserve_patches.mlx.adapter.core import Array, Cache, Processors, as_list
from fixserve_patches.mlx.processors import Seed, Seeded
from fixserve_patches.mlx_lm.adapter import generation, history, rows, store, upstream
from fixserve_patches.mlx_lm.adapter.server import with_job
from fixserve_patches.shared.checks.penalties import default_penalty_window

_REPORT = "https://github.com/jundot/omlx/issues/960"
FIX = ModuleFix(__name__, links=[_REPORT], request_hooks=[default_penalty_window], wraps=[with_job])
for kind in ("", "Rotating", "Quantized", "Chunked", "Concatenate"):
    FIX.wraps.append(upstream.CACHE.wrap(f"{kind}KVCache.trim", history.trim))
_UNKNOWN = (
    "a cache came without its tokens, so penalties see only the new ones; pass all_tokens, or "
    "call fixserve_patches.mlx_lm.remember_tokens(cache, tokens)"
)


class _Carrier(list[Any]):
    """A list that upstream keeps with its row, used to carry the tokens that came before it."""

    def __init__(self, items: Sequence[Any], before: list[int] | None) -> None:
        super().__init__(items)
        self.before = before


def _seeded(processors: Processors, before: list[int] | None, prompt: list[int]) -> Processors:
    # oMLX's fix has seeded its processors, and LM Studio's penalty keeps a history of its own.
    if any(type(p) is Seeded or hasattr(p, "token_history") for p in processors or ()):
        return processors
    if processors and before is None:
        FIX.record("warned", _UNKNOWN, once=True)
    return Seed((before or []) + prompt, FIX.id).applied_to(processors)


@FIX.at(rows.entering)
def _seed_row(row: rows.Row) -> None:
    if row.all_tokens is not None and len(row.all_tokens):
        return
    before = history.recall_tokens(row.cache)
    if before != []:
        row.processors = _seeded(row.processors, before, row.tokens)
        if row.staged:
            row.all_tokens = _Carrier([], before)
        else:
            row.processors = _Carrier(row.processors or [], before)


@FIX.after(generation.extracting_row)
def _extract_cache(result: Cache, batch: Any, /, idx: int) -> None:
    tokens = batch.tokens[idx]
    carrier = tokens if isinstance(tokens, list) else batch.logits_processors[idx]
    if (before := getattr(carrier, "before", [])) is not None:
        history.remember_tokens(result, before + as_list(tokens))


@FIX.around(*generation.ALONE)
def _generate(proceed: Proceed[object], /, prompt: Array, **options: Any) -> object:
    cache, processors = options.get("prompt_cache"), options.get("logits_processors")
    before = history.recall_tokens(cache)
    if processors:
        options["logits_processors"] = _seeded(processors, before, as_list(prompt))
        if options.get("num_draft_tokens") == 0:
            # With no draft token upstream forgets the output too. One changes no answer.
            options["num_draft_tokens"] = 1
    steps = proceed(**options)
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


@FIX.at(store.found)
def _remember(entry: store.Entry) -> None:
    # The server's key has stand-ins for image tokens, so prefer the prompt that it was made from.
    prompt = entry.job.prompt if entry.job else []
    known = (prompt if len(prompt) == len(entry.tokens) else entry.tokens)[: entry.held]
    if (
        isinstance(entry.cache, list)
        and {*map(type, known)} <= {int}
        and min(known, default=0) >= 0
    ):
        history.remember_tokens(entry.cache, known)
