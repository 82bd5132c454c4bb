"""Reads a prompt up to its last checkpoint, where upstream cannot be made to pause."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from fixserve_patches.mlx.adapter.core import Cache, mx
from fixserve_patches.mlx_lm.adapter import cache_parts, history
from fixserve_patches.mlx_lm.adapter.feeding import feed
from fixserve_patches.mlx_lm.adapter.server import Job
from fixserve_patches.mlx_lm.adapter.upstream import DEFAULT_PREFILL_STEP, generation
from fixserve_patches.shared.checkpoints.recording import Recording

_QUANTISATION_OPTIONS = ("quantized_kv_start", "kv_group_size", "kv_bits")


def take_checkpoint(recording: Recording, cache: Cache, row: int | None = None) -> None:
    """Save a cache that has reached the next stop, and at the last stop its body too."""
    position = recording.stops[0]
    save_body = partial(cache_parts.save_body, cache, row)
    recording.take(cache_parts.save_checkpoint(cache, row), save_body)
    if not recording.stops:
        recording.finish(position, save_body())


class CheckpointReader:
    """A reader of `rest`, the part of the prompt that `cache` does not hold."""

    def __init__(self, job: Job, recording: Recording, cache: Cache, rest: list[int]) -> None:
        self._job = job
        self._recording = recording
        self._cache = cache
        self._rest = rest

    def read(self, options: Mapping[str, Any], report: Callable[[int], object]) -> int:
        """Read up to the last stop, and return how many tokens of `rest` that took.

        `options` are those of upstream's generator.
        """
        recording = self._recording
        before = history.recall_tokens(self._cache)
        step = options.get("prefill_step_size", DEFAULT_PREFILL_STEP)
        quantise_at = self._quantisation_point(options, step)
        pauses = set(recording.stops)
        if quantise_at is not None:
            pauses.add(quantise_at)
        done = 0
        for position in sorted(pauses):
            goal = position - recording.start
            while done < goal:
                count = min(step, goal - done)
                feed(self._job.provider, self._rest[done : done + count], self._cache)
                done += count
                report(done)
            if recording.stops and recording.stops[0] == position:
                take_checkpoint(recording, self._cache)
            if position == quantise_at:
                settings = [options.get(name) for name in _QUANTISATION_OPTIONS]
                generation.maybe_quantize_kv_cache(self._cache, *settings)
        if done and before is not None:
            history.remember_tokens(self._cache, before + self._rest[:done])
        mx.clear_cache()
        return done

    def _quantisation_point(self, options: Mapping[str, Any], step: int) -> int | None:
        """Return where the bare server would quantise, which is at the end of one of its steps.

        Tokens before that see exact rows, and those after it quantised ones, however they are cut.
        """
        if options.get("kv_bits") is None:
            return None
        start = self._recording.start
        last_token = start + len(self._rest) - 1
        # The bare server has no checkpoints, so it would have read a resumed prompt from its start.
        position = 0 if self._job.is_resumed else start
        while position < last_token:
            position = min(position + step, last_token)
            if position >= options["quantized_kv_start"]:
                return max(position, start)
        return None
