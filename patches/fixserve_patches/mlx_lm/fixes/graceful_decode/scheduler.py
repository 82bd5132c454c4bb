"""Feeds mlx-lm's generation loop from the retry queue, and carries out its verdicts."""

import weakref
from collections.abc import Callable

from fixserve_patches.mlx.adapter.core import Cache, mx
from fixserve_patches.mlx.adapter.sealed_rows import SealedRows, can_be_sealed
from fixserve_patches.mlx.failure import Failure
from fixserve_patches.mlx.prefill import PrefillOwner
from fixserve_patches.mlx.recovery import DEFAULT_PREFILL_STEP, judge, settle_device
from fixserve_patches.mlx_lm.adapter import eviction, store, types
from fixserve_patches.mlx_lm.fixes.graceful_decode.health import Health
from fixserve_patches.mlx_lm.fixes.graceful_decode.retryable_request import RetryableRequest
from fixserve_patches.shared.retry import RetryQueue

Receive = Callable[[], types.QueuedRequest | None]
# The prompts whose caches stay in memory, or None to discard all, also those not yet saved.
Eviction = list[list[int]] | None


class Scheduler(PrefillOwner):
    """The scheduler of one generation thread."""

    def __init__(self, server: types.ResponseGenerator) -> None:
        self.server = server
        self._queue = RetryQueue[RetryableRequest]()
        self._generator: Callable[[], types.BatchGenerator | None] = lambda: None
        self._sealed: dict[RetryableRequest, SealedRows] = {}
        self.started = False
        self.health = Health(server.model_provider)
        # The server takes up one request at a time, so this is the one that it is setting up.
        self.admitted: RetryableRequest | None = None

    @property
    def _usual_step(self) -> int:
        flags = self.server.model_provider.cli_args
        return getattr(flags, "prefill_step_size", DEFAULT_PREFILL_STEP)

    def next_request(self, receive: Receive) -> types.QueuedRequest | None:
        """Return the request that the loop is to take up: a retry, a new one, or None."""
        self.started = True
        if self.admitted is not None and self.admitted.failure is not None:
            self.recover(self.admitted.failure)
        self.admitted = None
        self._queue.remove_if(lambda request: request.finished)
        self._sealed = {each: rows for each, rows in self._sealed.items() if not each.finished}
        if not self._queue.running:
            self.health.refresh()

        if request := self._queue.start_next():
            return self._admit(request)
        queued = receive() if self._queue.accepts_new else None
        if queued is None:
            return None
        request = RetryableRequest(queued)
        self._queue.start(request)
        return self._admit(request)

    def use_generator(self, generator: types.BatchGenerator) -> None:
        """Note the batch generator that the loop has just made."""
        self._generator = weakref.ref(generator)
        self._set_prefill_step()

    def make_room(self, *, keep_own: bool) -> None:
        self._evict([request.key for request in self._queue.running] if keep_own else [])

    def note_prompt_read(self, cache: Cache) -> None:
        """Seal the prompt's rows. Only a batch with stages stores them before the reply ends."""
        provider = self.server.model_provider
        is_plain = provider.draft_model is None and not provider.is_distributed
        if is_plain and len(self._queue.running) == 1 and can_be_sealed(cache):
            self._sealed = {self._queue.running[0]: SealedRows(cache)}

    def recover(self, failure: Failure) -> None:
        """Queue the interrupted requests again. Their batch is gone."""
        self._queue.remove_if(lambda request: request.finished)
        self.admitted = None
        settle_device()
        if failure.kind.is_of_the_device:
            self._store_sealed_rows()
        self._sealed = {}

        verdict = judge(self._queue, self._queue.running, failure, self._usual_step)
        if verdict.refused is not None:
            self.health.probe()
            verdict.refused.fail(failure.as_api_error())
        if verdict.discards_caches:
            self._evict_after_a_failure(None)
        elif verdict.evicts_all_but is not None:
            self._evict_after_a_failure([request.key for request in verdict.evicts_all_but])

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

    def _admit(self, request: RetryableRequest) -> types.QueuedRequest:
        self.admitted = request
        self._set_prefill_step()
        return request.attempt()

    def _set_prefill_step(self) -> None:
        generator = self._generator()
        if generator is not None and self.admitted is not None:
            generator.prefill_step_size = self.admitted.recovery.step or self._usual_step
