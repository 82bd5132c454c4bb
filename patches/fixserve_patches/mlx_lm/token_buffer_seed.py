"""Logits processors see the whole conversation, cached or not."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import wrapt

from fixserve import Fix, Wrap, record
from fixserve_patches.checks import default_penalty_window
from fixserve_patches.mlx_lm import history
from fixserve_patches.mlx_lm.rows import Row, on_insert
from fixserve_patches.mlx_lm.upstream import (
    CACHE,
    RESPONDER,
    Cache,
    Wrapped,
    on_extract,
    on_single_path,
    on_store,
    prompt_of,
)
from fixserve_patches.mlx_shared.processors import Seed

ID = "mlx-lm.token-buffer-seed"
_UNKNOWN = (
    "a cache came without its tokens, so penalties see only the new ones; pass all_tokens, or "
    "call fixserve_patches.mlx_lm.remember_tokens(cache, tokens)"
)

_served = threading.local()


class _Carrier(list[Any]):
    """A list that upstream keeps with its row, used to carry the tokens that came before it."""

    def __init__(self, items: Sequence[Any], before: list[int] | None) -> None:
        super().__init__(items)
        self.before = before


def _seeded(processors: Any, before: list[int] | None, prompt: list[int]) -> Any:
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
        prompt = [token for segment in row.segments for token in segment]
        row.processors = _seeded(row.processors, before, prompt)
        if row.staged:
            row.all_tokens = _Carrier([], before)
        else:
            row.processors = _Carrier(row.processors or [], before)


def _extract_cache(wrapped: Wrapped, batch: Any, /, idx: int) -> Any:
    cache, tokens = wrapped(idx), batch.tokens[idx]
    carrier = tokens if isinstance(tokens, list) else batch.logits_processors[idx]
    if (before := getattr(carrier, "before", [])) is not None:
        history.remember_tokens(cache, before + _as_list(tokens))
    return cache


def _generate(wrapped: Wrapped, _: None, /, prompt: Any, *args: Any, **kwargs: Any) -> Any:
    cache, processors = kwargs.get("prompt_cache"), kwargs.get("logits_processors")
    before = history.recall_tokens(cache)
    if processors:
        kwargs["logits_processors"] = _seeded(processors, before, _as_list(prompt))
        if kwargs.get("num_draft_tokens") == 0:
            # With no draft token upstream forgets the output too. One changes no answer.
            kwargs["num_draft_tokens"] = 1
    steps = wrapped(prompt, *args, **kwargs)
    if cache is None or before is None or len(prompt) == 0:
        return steps
    return _remembering(steps, cache, before + _as_list(prompt), len(prompt))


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


def _tokenize(wrapped: Wrapped, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    tokenized = wrapped(*args, **kwargs)
    _served.prompt = prompt_of(tokenized)
    return tokenized


def _fetch(wrapped: Wrapped, _: Any, /, model: Any, tokens: Any) -> Any:
    cache, rest = wrapped(model, tokens)
    # The server's key has stand-ins for image tokens, so prefer the prompt that it was made from.
    prompt = vars(_served).pop("prompt", tokens)
    known = (prompt if len(prompt) == len(tokens) else tokens)[: len(tokens) - len(rest)]
    if isinstance(cache, list) and all(isinstance(token, int) and token >= 0 for token in known):
        history.remember_tokens(cache, known)
    return cache, rest


def _as_list(tokens: Any) -> list[int]:
    return list(tokens.tolist() if hasattr(tokens, "tolist") else tokens)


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
        *on_insert(_seed_row),
        *on_single_path(_generate),
        *on_store("fetch_nearest_cache", _fetch),
        Wrap(f"{RESPONDER}._tokenize", _tokenize),
        *on_extract(_extract_cache),
        *(
            Wrap(f"{CACHE}:{kind}KVCache.trim", history.trim)
            for kind in ("", "Rotating", "Quantized", "Chunked", "Concatenate")
        ),
    ),
)
