"""Reads a prompt up to its last checkpoint, where upstream cannot be made to pause."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from fixserve_patches.mlx.adapter.core import Cache, mx
from fixserve_patches.mlx.prefill import in_safe_steps, prefill_owner
from fixserve_patches.mlx_lm.adapter import cache_parts, history
from fixserve_patches.mlx_lm.adapter.server import Job
from fixserve_patches.mlx_lm.adapter.upstream import generation, new_cache
from fixserve_patches.shared.checkpoints.recording import Recording

_CURED_BY = "mlx-lm.graceful-decode"
_DEFAULT_PREFILL_STEP = 2048
_QUANTISATION = ("quantized_kv_start", "kv_group_size", "kv_bits")


def take_checkpoint(recording: Recording, cache: Cache, row: int | None = None) -> None:
    position, body = recording.stops[0], partial(cache_parts.save_body, cache, row)
    recording.take(cache_parts.save_checkpoint(cache, row), body)
    if not recording.stops:
        recording.finish(position, body())


def _guarded(model: Any) -> Any:
    """Has a step that the device fails read again, unless the fix for that is off."""
    return in_safe_steps(model, _CURED_BY) if prefill_owner.get() else model


class ReadAhead:
    """A reader of `rest`, the part of the prompt that `cache` does not hold."""

    def __init__(self, job: Job, recording: Recording, cache: Cache, rest: list[int]) -> None:
        self._job = job
        self._recording = recording
        self._cache = cache
        self._rest = rest

    def read(self, options: Mapping[str, Any], report: Callable[[int], object]) -> int:
        """Returns how much of `rest` it read. `options` are those of upstream's generator."""
        recording, before = self._recording, history.recall_tokens(self._cache)
        step = options.get("prefill_step_size", _DEFAULT_PREFILL_STEP)
        quantise_at, done = self._quantisation_point(options, step), 0
        for position in sorted({*recording.stops, quantise_at or recording.start}):
            while (count := min(step, position - recording.start - done)) > 0:
                self._feed(self._rest[done : done + count])
                done += count
                report(done)
            if recording.stops and recording.stops[0] == position:
                take_checkpoint(recording, self._cache)
            if position == quantise_at:
                generation.maybe_quantize_kv_cache(self._cache, *map(options.get, _QUANTISATION))
        if done and before is not None:
            history.remember_tokens(self._cache, before + self._rest[:done])
        mx.clear_cache()
        return done

    def _feed(self, tokens: list[int]) -> None:
        provider, chunk = self._job.provider, mx.array(tokens)[None]
        assert provider.model is not None
        model = _guarded(provider.model)
        if provider.draft_model is None:
            model(chunk, cache=self._cache)
        else:
            split = len(new_cache(provider.model))
            model(chunk, cache=self._cache[:split])
            _guarded(provider.draft_model)(chunk, cache=self._cache[split:])
        mx.eval([layer.state for layer in self._cache])
        mx.clear_cache()

    def _quantisation_point(self, options: Mapping[str, Any], step: int) -> int | None:
        """Where the bare server would quantise: after the first of its steps that is far enough.

        Tokens before that see exact rows, and those after it quantised ones, however they are cut.
        """
        if options.get("kv_bits") is None:
            return None
        start = self._recording.start
        origin, last = 0 if self._job.is_resumed else start, start + len(self._rest) - 1
        ends = (min(end, last) for end in range(origin + step, last + step, step))
        point = next((end for end in ends if end >= options["quantized_kv_start"]), None)
        return point and max(point, start)
