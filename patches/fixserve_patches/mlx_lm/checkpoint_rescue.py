"""Hybrid and sliding-window models resume from the nearest checkpoint."""

import threading
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

from fixserve import Fix, Wrap
from fixserve.events import set_note
from fixserve_patches.checkpoints.recording import Recording
from fixserve_patches.mlx_lm import cache_parts, graceful_decode, token_buffer_seed
from fixserve_patches.mlx_lm.checkpoint_lookup import ID, Lookup
from fixserve_patches.mlx_lm.peers import peers_of
from fixserve_patches.mlx_lm.read_ahead import ReadAhead, take_checkpoint
from fixserve_patches.mlx_lm.rows import Row, around_insert, on_insert
from fixserve_patches.mlx_lm.upstream import (
    GENERATE,
    RESPONDER,
    STAGED,
    Wrapped,
    on_single_path,
    on_store,
)

_NO_CHECKPOINTS = (
    "This model takes no checkpoints, because this mlx-lm's chunked attention depends on how a "
    "prompt is cut. mlx-lm 0.32 mends that."
)
_ROWS = "_fixserve_recordings"


class _ThisThread(threading.local):
    lookup: Lookup | None = None
    generator: Any = None
    # For the row that is entering a staged batch: its recording, and upstream's own segment ends.
    entering: tuple[Recording, set[int]] | None = None


_thread = _ThisThread()


def _tokenize(wrapped: Wrapped, responder: Any, /, tokenizer: Any, request: Any, args: Any) -> Any:
    can_agree = not responder._is_distributed or peers_of(responder)
    _thread.lookup = Lookup(responder, tokenizer, request, args) if can_agree else None
    return wrapped(tokenizer, request, args)


def _fetch(wrapped: Wrapped, _: Any, /, model: Any, tokens: Any) -> Any:
    cache, rest = wrapped(model, tokens)
    lookup = _thread.lookup
    # Negative ids stand for images, which are read from embeddings.
    if lookup and _takes_checkpoints(lookup.blank_cache()) and min(tokens, default=-1) >= 0:
        return lookup.improve(model, tokens, cache, rest)
    return cache, rest


def _takes_checkpoints(blank: list[Any]) -> bool:
    is_possible = cache_parts.can_be_read_in_parts(blank)
    set_note(ID, "" if is_possible else _NO_CHECKPOINTS)
    return is_possible and cache_parts.needs_checkpoints(blank)


def _claim() -> tuple[Lookup, Recording] | None:
    lookup, _thread.lookup = _thread.lookup, None
    return (lookup, lookup.recording) if lookup and lookup.recording else None


def _generate(wrapped: Wrapped, _: None, /, prompt: Any, *args: Any, **kwargs: Any) -> Any:
    claimed = _claim() if kwargs.get("prompt_cache") is not None else None
    return (
        _single(wrapped, *claimed, prompt, args, kwargs)
        if claimed
        else wrapped(prompt, *args, **kwargs)
    )


def _single(
    wrapped: Wrapped, lookup: Lookup, recording: Recording, prompt: Any, args: Any, options: Any
) -> Iterator[Any]:
    total, report = len(prompt), options.get("prompt_progress_callback") or (lambda *_: None)
    reader = ReadAhead(lookup, recording, options["prompt_cache"], prompt.tolist())
    done = reader.read(options, lambda done: report(done, total))
    if options.get("prompt_progress_callback"):
        options["prompt_progress_callback"] = lambda read, _: report(done + read, total)
    yield from wrapped(prompt[done:], *args, **options)


def _enter(row: Row) -> None:
    if not (claimed := _claim()):
        return
    lookup, recording = claimed
    rest = [token for segment in row.segments for token in segment]
    if not row.staged:
        assert row.cache is not None

        def report(done: int) -> None:
            graceful_decode.report_progress(done, len(rest))

        options = {"prefill_step_size": _thread.generator.prefill_step_size}
        row.segments = [rest[ReadAhead(lookup, recording, row.cache, rest).read(options, report) :]]
        return
    if recording.stops and recording.stops[0] == recording.start and row.cache is not None:
        take_checkpoint(recording, row.cache)
    own_ends = {*accumulate(map(len, row.segments)), len(rest) - 1}
    ends = sorted({0, *own_ends, *(stop - recording.start for stop in recording.stops)})
    row.segments = [rest[begin:end] for begin, end in pairwise(ends)]
    _thread.entering = (recording, own_ends)


def _insert(wrapped: Wrapped, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
    _thread.generator = generator
    try:
        uids = wrapped(*args, **kwargs)
        if _thread.entering and _thread.entering[0].stops:
            vars(generator).setdefault(_ROWS, {})[uids[0]] = _thread.entering
        return uids
    finally:
        _thread.generator = _thread.entering = None


def _next(wrapped: Wrapped, generator: Any, /) -> Any:
    step = wrapped()
    if rows := vars(generator).get(_ROWS):
        batch = generator._prompt_batch
        for response in step[0]:
            recording, own_ends = rows.get(response.uid, (None, ()))
            if recording and recording.start + response.progress[0] == recording.stops[0]:
                take_checkpoint(recording, batch.prompt_cache, batch.uids.index(response.uid))
                # At the end of a segment the server stores a whole copy of the cache.
                response.end_of_segment = response.progress[0] in own_ends
                if not recording.stops:
                    del rows[response.uid]
    return step


def _remove(wrapped: Wrapped, generator: Any, /, uids: Any, *args: Any, **kwargs: Any) -> Any:
    for uid in uids:
        vars(generator).get(_ROWS, {}).pop(uid, None)
    return wrapped(uids, *args, **kwargs)


FIX = Fix(
    id=ID,
    symptom="Hybrid and sliding-window models read the whole prompt again after an edit.",
    remedy=(
        "Saves the state that cannot be trimmed at each turn boundary, within a byte budget, "
        "and resumes from the nearest checkpoint before the first changed token."
    ),
    requires=(token_buffer_seed.ID,),
    wraps=(
        Wrap(f"{RESPONDER}._tokenize", _tokenize, parameters=("tokenizer", "request", "args")),
        *on_store("fetch_nearest_cache", _fetch),
        *on_single_path(_generate),
        *on_insert(_enter),
        *around_insert(_insert),
        Wrap(f"{GENERATE}:BatchGenerator._next", _next, versions=STAGED),
        Wrap(f"{GENERATE}:BatchGenerator.remove", _remove, parameters=("uids",), versions=STAGED),
    ),
)
