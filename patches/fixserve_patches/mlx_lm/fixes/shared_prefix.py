"""Requests that start together each read their long common prefix.

The later one waits until the first has read it, and goes on from a copy.
"""

import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fixserve import ModuleFix, Proceed, attached, current_exchange
from fixserve.errors import ApiError, ClientLeftError
from fixserve_patches.mlx_lm.adapter import generation, rows, server, store, types, upstream
from fixserve_patches.shared.checkpoints.tokens import common_length, pack

FIX = ModuleFix(
    __name__,
    affects=upstream.STAGED,
    requires=("mlx-lm.graceful-decode",),
    seams=(*generation.ROWS, *store.EVICTION),
    wraps=[server.with_job],
)

# A shorter prefix is read sooner than it is copied.
_WORTH_SHARING = 256
_SECONDS_BETWEEN_CHECKS = 0.01


class _PrefixIsComingError(ApiError):
    """Makes a request wait for another's prefill. It starts over once `may_go_on()` is true."""

    def __init__(self, may_go_on: Callable[[], bool]) -> None:
        super().__init__("The request has to wait for its prefix.", status=503, code="server_busy")
        self.may_go_on = may_go_on


@dataclass
class _Prefill:
    """A `prompt` that a row has begun at token `start`.

    `wanted` has each length that a request waits for, and whether a segment ended there anyway.
    """

    generator: "weakref.ref[types.BatchGenerator]"
    prompt: list[int]
    start: int
    wanted: dict[int, bool] = field(default_factory=dict)


def _prefills_of(job: server.Job) -> dict[int, _Prefill]:
    """Return the prompts that the server's batch is reading, by the uids of their rows."""
    return attached(job.server, "prefills", dict)


@FIX.at(rows.entering)
def _note_prefill(row: rows.Row) -> None:
    job = server.current_job()
    if job is None or job.provider.is_distributed:
        return
    prefill = _Prefill(weakref.ref(row.generator), job.prompt, len(job.prompt) - len(row.tokens))
    row.on_entry.append(lambda uid: _prefills_of(job).update({uid: prefill}))


@FIX.after(generation.making_generator)
def _forget_earlier_batch(result: None, generator: types.BatchGenerator, /) -> None:
    if job := server.current_job():
        _prefills_of(job).clear()


@FIX.at(server.tokenized)
def _wait_for_a_prefix(job: server.Job) -> None:
    prefills = _prefills_of(job)
    if not prefills or job.cold or not job.submission.may_wait_for_a_prefix:
        return
    # The last token of either prompt is not read before its reply begins.
    packed = pack(job.prompt[:-1])
    lengths = {uid: common_length(packed, pack(one.prompt[:-1])) for uid, one in prefills.items()}
    uid = max(lengths, key=lengths.__getitem__)
    prefill = prefills[uid]
    length = lengths[uid]
    generator = prefill.generator()
    if generator is None or length - prefill.start < _WORTH_SHARING:
        return
    if length <= store.longest_prefix_in(job.server.prompt_cache, job.provider.model_key, packed):
        return
    segments = generation.segments_left_of(generator, uid)
    read = len(prefill.prompt) - sum(map(len, segments))
    if length <= read:
        if segments:
            _store(job, generator, uid, prefill.prompt[:read])
        return
    prefill.wanted.setdefault(length, not _cut(segments, length - read))
    job.submission.may_wait_for_a_prefix = False
    FIX.record("repaired", f"had a request wait for {length} tokens that another is reading")
    raise _PrefixIsComingError(lambda: not _is_coming(prefills.get(uid), prefill, length))


def _is_coming(current: _Prefill | None, prefill: _Prefill, length: int) -> bool:
    return current is prefill and length in prefill.wanted and prefill.generator() is not None


def _cut(segments: list[list[int]], count: int) -> bool:
    """Make a segment end after `count` tokens. Return False if one did so already."""
    for index, segment in enumerate(segments):
        if count < len(segment):
            segments[index : index + 1] = [segment[:count], segment[count:]]
            return True
        count -= len(segment)
        if not count:
            break
    return False


def _store(job: server.Job, generator: types.BatchGenerator, uid: int, tokens: list[int]) -> None:
    if cache := generation.cache_of(generator, uid):
        job.server.prompt_cache.insert_cache(job.provider.model_key, tokens, cache)


@FIX.after(generation.stepping)
def _store_due_prefixes(
    result: tuple[list[Any], object], generator: types.BatchGenerator, /
) -> None:
    job = server.current_job()
    if job is None:
        return
    prefills = _prefills_of(job)
    prompt_responses, _ = result
    for response in prompt_responses:
        prefill = prefills.get(response.uid)
        if prefill is None:
            continue
        read = prefill.start + response.progress[0]
        if read in prefill.wanted:
            _store(job, generator, response.uid, prefill.prompt[:read])
            # At the end of one of its own segments, the server stores a copy too.
            response.end_of_segment = prefill.wanted.pop(read)
        if response.end_of_prompt:
            del prefills[response.uid]


@FIX.before(generation.removing)
def _forget_rows(uids: list[int]) -> None:
    if job := server.current_job():
        for uid in uids:
            _prefills_of(job).pop(uid, None)


@FIX.around(server.submitting)
def _submit_again(proceed: Proceed[object], /) -> object:
    """Keep a request that has to wait in its handler's thread, and then submit it again."""
    try:
        return proceed()
    except _PrefixIsComingError as error:
        exchange = current_exchange()
        while not error.may_go_on():
            if exchange and exchange.has_left():
                raise ClientLeftError from None
            time.sleep(_SECONDS_BETWEEN_CHECKS)
    return proceed()
