"""Decides which requests run again after a failure, and which one is to blame."""

import weakref
from collections import deque
from collections.abc import Callable

from fixserve import record
from fixserve_patches.mlx.adapter.core import Cache, mx
from fixserve_patches.mlx.adapter.sealed_rows import SealedRows, can_be_sealed
from fixserve_patches.mlx.failure import Failure
from fixserve_patches.mlx.prefill import PrefillOwner, settle_device
from fixserve_patches.mlx.recovery import Kind
from fixserve_patches.mlx_lm.adapter import eviction, store, types
from fixserve_patches.mlx_lm.fixes.graceful_decode.health import Health
from fixserve_patches.mlx_lm.fixes.graceful_decode.retryable_request import RetryableRequest

_DEFAULT_PREFILL_STEP = 2048
Receive = Callable[[], types.QueuedRequest | None]
# The prompts whose caches stay in memory, or None to discard all, also those not yet saved.
Eviction = list[list[int]] | None


class Scheduler(PrefillOwner):
    """The scheduler of one generation thread."""

    def __init__(self, server: types.ResponseGenerator) -> None:
        self.server = server
        self._running: list[RetryableRequest] = []
        self._waiting: deque[RetryableRequest] = deque()
        self._generator: Callable[[], types.BatchGenerator | None] = lambda: None
        self._sealed: dict[RetryableRequest, SealedRows] = {}
        self.started = False
        self.health = Health(server.model_provider)
        # The server takes up one request at a time, so this is the one that it is setting up.
        self.admitted: RetryableRequest | None = None

    @property
    def _usual_step(self) -> int:
        flags = self.server.model_provider.cli_args
        return getattr(flags, "prefill_step_size", _DEFAULT_PREFILL_STEP)

    def next_request(self, receive: Receive) -> types.QueuedRequest | None:
        self.started = True
        if self.admitted is not None and (failure := self.admitted.failure):
            self.recover(failure)
        self.admitted = None
        self._running = [request for request in self._running if not request.finished]
        self._sealed = {each: rows for each, rows in self._sealed.items() if not each.finished}
        while self._waiting and self._waiting[0].finished:
            self._waiting.popleft()
        if not self._running:
            self.health.refresh()

        if any(request.alone for request in self._running):
            return None
        if self._waiting:
            if self._running and self._waiting[0].alone:
                return None
            return self._admit(self._waiting.popleft())
        # A client that keeps resending a bad request must not keep the others from finishing.
        if any(request.interruptions > 1 for request in self._running):
            return None
        return None if (queued := receive()) is None else self._admit(RetryableRequest(queued))

    def use_generator(self, generator: types.BatchGenerator) -> None:
        self._generator = weakref.ref(generator)
        self._set_prefill_step()

    def make_room(self, *, keep_own: bool) -> None:
        self._evict([request.key for request in self._running if keep_own])

    def note_prompt_read(self, cache: Cache) -> None:
        """Only a batch with stages stores a prompt's rows before its reply has ended."""
        provider = self.server.model_provider
        is_plain = provider.draft_model is None and not provider.is_distributed
        if is_plain and len(self._running) == 1 and can_be_sealed(cache):
            self._sealed = {self._running[0]: SealedRows(cache)}

    def recover(self, failure: Failure) -> None:
        """Queue the interrupted requests again. Their batch is gone."""
        interrupted = [request for request in self._running if not request.finished]
        self._running, self.admitted = [], None
        settle_device()
        if failure.kind.is_of_the_device:
            self._store_sealed_rows()
        self._sealed = {}

        is_corrupt = failure.kind is Kind.CORRUPT
        named = [one for one in interrupted if is_corrupt and one.uid == failure.uid]
        suspects = named or interrupted
        for request in interrupted:  # leaves the newest, the likeliest cause, at the front
            request.interruptions += 1
            request.alone = request in suspects
            self._waiting.appendleft(request)
        if len(suspects) == 1:
            self._blame(suspects[0], failure)
        else:
            record(failure.fix_id, "retried", f"{len(suspects)} requests after a {failure.cause}")

        if is_corrupt:
            # A prompt's checkpoints are saved before its first token can show that they are bad.
            self._evict_after_a_failure(None)
        elif failure.kind is Kind.OUT_OF_MEMORY:
            kept = [request.key for request in interrupted if request.recovery.keeps_own_cache]
            self._evict_after_a_failure(kept)

    def _store_sealed_rows(self) -> None:
        model = self.server.model_provider.model_key
        for request, rows in self._sealed.items():
            if cache := rows.salvage():
                self.server.prompt_cache.insert_cache(model, request.key[: rows.length], cache)

    def _evict_after_a_failure(self, kept: Eviction) -> None:
        self._evict(kept)

    def _evict(self, kept: Eviction) -> None:
        if kept is None:
            store.empty_store(self.server.prompt_cache)
        else:
            model = self.server.model_provider.model_key
            eviction.evict_all_but(self.server.prompt_cache, model, kept)
        mx.clear_cache()

    def _blame(self, request: RetryableRequest, failure: Failure) -> None:
        self._waiting.remove(request)
        if failure.allows_retry(request.recovery, self._usual_step, len(request.delivered)):
            record(failure.fix_id, "retried", f"one request after a {failure.cause}")
            self._waiting.appendleft(request)
            return
        record(failure.fix_id, "refused", f"one request that fails alone with a {failure.cause}")
        self.health.probe()
        request.fail(failure.as_api_error())
        for neighbour in self._waiting:
            neighbour.alone = False

    def _admit(self, request: RetryableRequest) -> types.QueuedRequest:
        self.admitted = request
        self._running.append(request)
        self._set_prefill_step()
        return request.attempt()

    def _set_prefill_step(self) -> None:
        if (generator := self._generator()) is not None and self.admitted is not None:
            generator.prefill_step_size = self.admitted.recovery.step or self._usual_step
