"""Hybrid and sliding-window models read the whole prompt again after an edit.

Saves the state that cannot be trimmed at each turn boundary, within a byte budget, and resumes from
the nearest checkpoint before the first changed token.
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

from fixserve import ModuleFix, Proceed, attached, set_note
from fixserve_patches.mlx.adapter.core import Array, as_list
from fixserve_patches.mlx_lm.adapter import cache_parts, generation, peers
from fixserve_patches.mlx_lm.adapter.cache_rows import PLAIN_ROWS
from fixserve_patches.mlx_lm.adapter.rows import Row, entering
from fixserve_patches.mlx_lm.adapter.server import Job, current_job, loading, with_job
from fixserve_patches.mlx_lm.adapter.store import Entry, Search, searching
from fixserve_patches.mlx_lm.adapter.types import BatchGenerator, ModelProvider
from fixserve_patches.mlx_lm.adapter.upstream import STAGED, new_cache
from fixserve_patches.mlx_lm.fixes.checkpoint_rescue.read_ahead import ReadAhead, take_checkpoint
from fixserve_patches.mlx_lm.fixes.checkpoint_rescue.resuming import resume
from fixserve_patches.mlx_lm.fixes.checkpoint_rescue.sizes import size_of_checkpoints
from fixserve_patches.shared.checkpoints.plan import NEAR
from fixserve_patches.shared.checkpoints.recording import Recording

_SEAMS = (*peers.RANKS, *generation.PROMPTS, *PLAIN_ROWS)
FIX = ModuleFix(__name__, requires=("mlx-lm.token-buffer-seed",), seams=_SEAMS, wraps=[with_job])

_NO_CHECKPOINTS = (
    "This model takes no checkpoints, because this mlx-lm's chunked attention depends on how a "
    "prompt is cut. `chunked-cache` mends that, and so does mlx-lm 0.32."
)


@FIX.after(loading)
def _measure(result: object, provider: ModelProvider, /) -> None:
    size_of_checkpoints(provider)


@FIX.at(searching)
def _search(entry: Entry, search: Search, tokens: list[int]) -> None:
    search(tokens)
    if (job := entry.job) and (peers.rank_of(job.server) is None or peers.peers_of(job.server)):
        blank = new_cache(job.provider.model, job.provider.draft_model)
        # Negative ids stand for images, which are read from embeddings.
        if _takes_checkpoints(blank) and min(tokens, default=-1) >= 0:
            resume(job, entry)


def _takes_checkpoints(blank: list[Any]) -> bool:
    is_possible = cache_parts.can_be_read_in_parts(blank)
    set_note(FIX.id, "" if is_possible else _NO_CHECKPOINTS)
    return is_possible and cache_parts.needs_checkpoints(blank)


def _claim() -> tuple[Job, Recording] | None:
    if (job := current_job()) is None or (recording := job.recording) is None:
        return None
    job.recording = None
    return job, recording


def _recordings(generator: BatchGenerator) -> dict[int, tuple[Recording, set[int]]]:
    """For each row of a staged batch that takes checkpoints, with upstream's own segment ends."""
    return attached(generator, "recordings", dict)


@FIX.around(*generation.ALONE)
def _generate(proceed: Proceed[Any], /, prompt: Array, **options: Any) -> object:
    def read_in_parts(job: Job, recording: Recording) -> Iterator[object]:
        total, report = len(prompt), options.get("prompt_progress_callback")
        reader = ReadAhead(job, recording, options["prompt_cache"], as_list(prompt))
        done = reader.read(options, lambda done: report and report(done, total))
        later = {"prompt_progress_callback": lambda n, _: report(done + n, total)} if report else {}
        yield from proceed(prompt=prompt[done:], **later)

    claimed = _claim() if options.get("prompt_cache") is not None else None
    return read_in_parts(*claimed) if claimed else proceed()


@FIX.at(entering)
def _enter(row: Row) -> None:
    if not (claimed := _claim()):
        return
    (job, recording), rest = claimed, row.tokens
    if not row.staged:
        assert row.cache is not None
        reader = ReadAhead(job, recording, row.cache, rest)
        options = {"prefill_step_size": row.generator.prefill_step_size}
        read = reader.read(options, lambda done: job.report_progress(done, len(rest)))
        row.segments = [rest[read:]]
        return
    if recording.stops and recording.stops[0] == recording.start and row.cache is not None:
        take_checkpoint(recording, row.cache)
    stops = [stop - recording.start for stop in recording.stops]
    own_ends = {*accumulate(map(len, row.segments)), len(rest) - 1}
    if recording.is_cold:
        own_ends = _moved_back(own_ends, stops, len(rest) - 1)
    ends = sorted({0, *own_ends, *stops})
    row.segments = [rest[begin:end] for begin, end in pairwise(ends)]
    if recording.stops:
        rows = _recordings(row.generator)
        row.on_entry.append(lambda uid: rows.update({uid: (recording, own_ends)}))


def _moved_back(ends: set[int], stops: list[int], last: int) -> set[int]:
    """Upstream ends a segment a few tokens after a stop, which would take a pass of their own."""
    moved = set(ends)
    for end in sorted(end for end in ends if end < last):
        stop = max((stop for stop in stops if 0 < stop <= end), default=end)
        if end - stop <= NEAR and stop not in moved:
            moved.remove(end)
            moved.add(stop)
    return moved


@FIX.after(generation.stepping, versions=STAGED)
def _next(result: tuple[list[Any], object], generator: BatchGenerator, /) -> None:
    for response in result[0] if (rows := _recordings(generator)) else ():
        recording, own_ends = rows.get(response.uid, (None, ()))
        if recording and recording.start + response.progress[0] == recording.stops[0]:
            batch = generation.prompt_batch(generator)
            take_checkpoint(recording, batch.prompt_cache, batch.uids.index(response.uid))
            # At the end of a segment the server stores a whole copy of the cache.
            response.end_of_segment = response.progress[0] in own_ends
            if not recording.stops:
                del rows[response.uid]


@FIX.before(generation.removing, versions=STAGED)
def _remove(generator: BatchGenerator, /, uids: list[int]) -> None:
    for uid in uids:
        _recordings(generator).pop(uid, None)
