"""Hybrid and sliding-window models read the whole prompt again after an edit.

Saves the state that cannot be trimmed at each turn boundary, within a byte budget, and resumes from
the nearest checkpoint before the first changed token.
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

from fixserve import ModuleFix, Proceed, set_note
from fixserve_patches.mlx.adapter.core import Array, Cache, as_list
from fixserve_patches.mlx_lm.adapter import (
    cache_parts,
    cache_rows,
    generation,
    peers,
    rows,
    server,
    store,
    types,
)
from fixserve_patches.mlx_lm.adapter.state import RecordedRow, batch_state
from fixserve_patches.mlx_lm.adapter.upstream import STAGED, new_cache
from fixserve_patches.mlx_lm.fixes.checkpoint_rescue.reading import (
    CheckpointReader,
    take_checkpoint,
)
from fixserve_patches.mlx_lm.fixes.checkpoint_rescue.resuming import (
    plan_checkpoints,
    resume_from_checkpoint,
    size_of_checkpoints,
)
from fixserve_patches.shared.checkpoints.plan import NEAR
from fixserve_patches.shared.checkpoints.recording import Recording

FIX = ModuleFix(
    __name__,
    requires=("mlx-lm.token-buffer-seed",),
    seams=(*peers.RANKS, *generation.PROMPTS, *cache_rows.PLAIN_ROWS),
    wraps=[server.with_job],
)

_NO_CHECKPOINTS = (
    "This model takes no checkpoints, because this mlx-lm's chunked attention depends on how a "
    "prompt is cut. `chunked-cache` mends that, and so does mlx-lm 0.32."
)


@FIX.after(server.loading)
def _measure_checkpoints(result: object, provider: types.ModelProvider, /) -> None:
    size_of_checkpoints(provider)


@FIX.at(store.resuming)
def _resume_and_plan(entry: store.Entry) -> None:
    job = entry.job
    if job is None:
        return
    has_other_ranks = peers.rank_of(job.server) is not None
    if has_other_ranks and peers.peers_of(job.server) is None:
        return  # they could not agree on a checkpoint
    blank = new_cache(job.provider.model, job.provider.draft_model)
    # Negative ids stand for images, which are read from embeddings.
    if _takes_checkpoints(blank) and entry.tokens and min(entry.tokens) >= 0:
        resume_from_checkpoint(job, entry)
        if not job.submission.reads_ahead:
            job.recording = plan_checkpoints(job, entry)


def _takes_checkpoints(blank: Cache) -> bool:
    """Return whether a model with this kind of cache needs checkpoints, and can have them."""
    is_possible = cache_parts.can_be_read_in_parts(blank)
    set_note(FIX.id, "" if is_possible else _NO_CHECKPOINTS)
    return is_possible and cache_parts.needs_checkpoints(blank)


def _take_recording(job: server.Job) -> Recording:
    """Take the recording from a job that has one, so that only one prefill makes it."""
    recording = job.recording
    assert recording is not None
    job.recording = None
    return recording


@FIX.around(*generation.ALONE)
def _record_sequence(proceed: Proceed[Any], /, prompt: Array, **options: Any) -> object:
    """Read the prompt up to its last checkpoint, and leave the rest to upstream."""
    job = server.current_job()
    cache = options.get("prompt_cache")
    if job is None or job.recording is None or cache is None:
        return proceed()
    recording = _take_recording(job)
    progress_callback = options.get("prompt_progress_callback")

    def report(done: int) -> None:
        if progress_callback:
            progress_callback(done, len(prompt))

    def steps() -> Iterator[object]:
        read = CheckpointReader(job, recording, cache, as_list(prompt)).read(options, report)
        changes: dict[str, object] = {"prompt": prompt[read:]}
        if progress_callback:
            changes["prompt_progress_callback"] = lambda done, total: report(read + done)
        yield from proceed(**changes)

    return steps()


@FIX.at(rows.entering)
def _record_row(row: rows.Row) -> None:
    job = server.current_job()
    if job is None or job.recording is None:
        return
    recording = _take_recording(job)
    if row.staged:
        _end_segments_at_stops(row, recording)
    else:
        _read_before_entry(row, recording, job)


def _read_before_entry(row: rows.Row, recording: Recording, job: server.Job) -> None:
    """Read a row up to its last checkpoint before it enters, as a one-stage batch cannot pause."""
    assert row.cache is not None
    tokens = row.tokens
    reader = CheckpointReader(job, recording, row.cache, tokens)
    options = {"prefill_step_size": row.generator.prefill_step_size}
    read = reader.read(options, lambda done: job.report_progress(done, len(tokens)))
    row.segments = [tokens[read:]]


def _end_segments_at_stops(row: rows.Row, recording: Recording) -> None:
    """Cut a row at each stop, since a batch with stages pauses at the end of each segment."""
    if recording.stops and recording.stops[0] == recording.start and row.cache is not None:
        take_checkpoint(recording, row.cache)
    tokens = row.tokens
    last_token = len(tokens) - 1
    stops = [stop - recording.start for stop in recording.stops]
    upstream_ends = set(accumulate(len(segment) for segment in row.segments))
    upstream_ends.add(last_token)
    if recording.is_cold:
        upstream_ends = _moved_back_to_stops(upstream_ends, stops, last_token)
    ends = sorted({0, *upstream_ends, *stops})
    row.segments = [tokens[begin:end] for begin, end in pairwise(ends)]
    if not recording.stops:
        return
    recorded_rows = batch_state(row.generator).recorded_rows

    def remember(uid: int) -> None:
        recorded_rows[uid] = RecordedRow(recording, upstream_ends)

    row.on_entry.append(remember)


def _moved_back_to_stops(ends: set[int], stops: list[int], last_token: int) -> set[int]:
    """Return upstream's ends of segments, with those that closely follow a stop moved onto it.

    The few tokens between the two would take a pass of their own.
    """
    moved = set(ends)
    for end in sorted(end for end in ends if end < last_token):
        stop = max((stop for stop in stops if 0 < stop <= end), default=end)
        if end - stop <= NEAR and stop not in moved:
            moved.remove(end)
            moved.add(stop)
    return moved


@FIX.after(generation.stepping, versions=STAGED)
def _take_due_checkpoints(
    result: tuple[list[Any], object], generator: types.BatchGenerator, /
) -> None:
    recorded_rows = batch_state(generator).recorded_rows
    prompt_responses, _ = result
    for response in prompt_responses:
        if response.uid not in recorded_rows:
            continue
        recording, segment_ends = recorded_rows[response.uid]
        read = response.progress[0]
        if recording.start + read != recording.stops[0]:
            continue
        batch = generation.prompt_batch(generator)
        take_checkpoint(recording, batch.prompt_cache, batch.uids.index(response.uid))
        # At the end of a segment the server stores a whole copy of the cache.
        response.end_of_segment = read in segment_ends
        if not recording.stops:
            del recorded_rows[response.uid]


@FIX.before(generation.removing, versions=STAGED)
def _forget_rows(generator: types.BatchGenerator, /, uids: list[int]) -> None:
    for uid in uids:
        batch_state(generator).recorded_rows.pop(uid, None)
