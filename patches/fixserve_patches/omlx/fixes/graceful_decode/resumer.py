"""Lets requests into oMLX's scheduler as the retry queue allows, and carries out its verdicts.

An interrupted request is aborted and added again, so the app itself frees all that it held and
looks for its prompt in the prefix cache. The outputs that its client already has are held back.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from fixserve_patches.mlx.failure import Failure, kind_of
from fixserve_patches.mlx.prefill import PrefillOwner
from fixserve_patches.mlx.recovery import judge, settle_device
from fixserve_patches.mlx.replay import NotResumedError, Replay
from fixserve_patches.omlx.adapter import scheduler
from fixserve_patches.omlx.adapter.scheduler import Output, Request, Scheduler, StepOutput
from fixserve_patches.shared.retry import RetryQueue

_IMAGES_ARE_GONE = "The reply was interrupted by a {cause}. Send the request again."


class _Tracked(Replay):
    """A request of the app's, across every attempt at it."""

    def __init__(self, request: Request, first_state: dict[str, Any]) -> None:
        super().__init__()
        self.request = request
        self.has_images = request.vlm_inputs_embeds is not None
        # What the request held when it arrived. Without this it cannot be made again.
        self.first_state: dict[str, Any] | None = first_state


class Resumer(PrefillOwner):
    """The retries of one scheduler of the app's. Only that scheduler's thread uses it."""

    def __init__(self, owner: Scheduler) -> None:
        self._owner = owner
        self._queue = RetryQueue[_Tracked]()
        self._tracked: dict[str, _Tracked] = {}
        # The outputs of the present step, which the app loses if the step fails.
        self._unsent: list[Output] = []
        # The errors that are to be added to them.
        self._errors: list[Output] = []
        # This holds the model's stand-in in place while a prompt is read sparsely.
        self.sparse_prefill = ExitStack()

    def largest_step(self) -> int | None:
        return self._queue.largest_step

    def track(self, request: Request, first_state: dict[str, Any]) -> None:
        """Note a request that the app has added, unless this is a later attempt."""
        known = self._tracked.get(request.request_id)
        if known is None or known.request is not request:
            self._tracked[request.request_id] = _Tracked(request, first_state)

    @contextmanager
    def admitting(self) -> Iterator[None]:
        """Show the app only those of its waiting requests that may run now."""
        self._forget_ended()
        if self._queue.accepts_new:
            yield
            return
        waiting = self._owner.waiting
        running = [tracked.request for tracked in self._queue.running]
        held = [request for request in waiting if request not in running]
        for request in held:
            waiting.remove(request)
        try:
            while tracked := self._queue.start_next():
                held.remove(tracked.request)
                self._add_again(tracked)
            yield
        finally:
            waiting.extend(held)

    def start_attempt(self, request: Request) -> list[int]:
        """Note that a request's prefill begins, and return the tokens to steer it through."""
        tracked = self._tracked.get(request.request_id)
        if tracked is None:
            return []
        if tracked not in self._queue.running:
            self._queue.start(tracked)
        if not tracked.interruptions:  # the app may start a reply afresh by itself
            tracked.delivered.clear()
        tracked.start_attempt()
        return tracked.delivered

    def only_new(self, outputs: list[Output]) -> list[Output]:
        """Return the outputs that their clients do not have yet."""
        new = [output for output in outputs if self._take_output(output)]
        self.note_unsent(new)
        return new

    def note_unsent(self, outputs: list[Output]) -> None:
        """Keep outputs until the end of the step, in case it fails."""
        self._unsent += outputs

    def end_step(self, output: StepOutput) -> StepOutput:
        """Return the output of a step, with the errors of the requests that were given up in it."""
        output.outputs += self._errors
        self._errors = []
        self._unsent = []
        self._forget_ended()
        return output

    def can_cure(self, error: Exception) -> bool:
        """Return whether this is an error of the device, and the requests can be made again."""
        if scheduler.is_own_error(error) or scheduler.drafts_outside_the_batch(self._owner):
            return False
        return kind_of(error).is_of_the_device and bool(self._queue.running)

    def recover(self, failure: Failure, only_victim: Request | None) -> StepOutput:
        """Queue the interrupted requests again, and return the output of the step that failed.

        Unless there is an `only_victim`, the whole batch is lost.
        """
        if only_victim is None:
            self._replace_batch()
        # A reply may have ended in this step. Its cache cannot be trusted, so it is not stored.
        for request in list(self._owner.running.values()):
            if request.is_finished():
                scheduler.discard(self._owner, request)
        self._forget_ended()

        interrupted = list(self._queue.running)
        if only_victim is not None:
            interrupted = [tracked for tracked in interrupted if tracked.request is only_victim]
        for tracked in interrupted:
            scheduler.discard(self._owner, tracked.request)
        verdict = judge(self._queue, interrupted, failure, self._owner.config.prefill_step_size)
        if verdict.refused is not None:
            self._give_up(verdict.refused, str(failure.as_api_error()))
        for tracked in verdict.retried:
            if tracked.first_state is None:
                self._give_up(tracked, _IMAGES_ARE_GONE.format(cause=failure.cause))
            else:
                scheduler.put_back(self._owner, tracked.request, tracked.first_state)
        settle_device()
        return self.end_step(scheduler.step_output(self._unsent))

    def _replace_batch(self) -> None:
        next_uid = scheduler.drop_batch(self._owner)
        settle_device()
        scheduler.make_batch(self._owner, self._queue.running[0].request, next_uid)

    def _add_again(self, tracked: _Tracked) -> None:
        del self._owner.requests[tracked.request.request_id]
        try:
            self._owner.add_request(tracked.request)
        except Exception as error:  # the app may find no memory for it now
            self._give_up(tracked, str(error))

    def _take_output(self, output: Output) -> bool:
        """Note an output's tokens, and return whether it is new to the client."""
        tracked = self._tracked.get(output.request_id)
        if tracked is None:
            return True
        if tracked.has_images:
            # The app lets go of the images' features now, and keeping them would cost memory.
            tracked.first_state = None
        try:
            are_new = [tracked.take_token(token) for token in output.new_token_ids]
        except NotResumedError as error:
            self._owner.abort_request(output.request_id)
            self._give_up(tracked, str(error))
            return False
        return output.finished or not are_new or any(are_new)

    def _give_up(self, tracked: _Tracked, message: str) -> None:
        self._queue.remove(tracked)
        self._errors.append(scheduler.error_output(tracked.request, message))

    def _forget_ended(self) -> None:
        self._queue.remove_if(self._has_ended)
        self._tracked = {
            request_id: tracked
            for request_id, tracked in self._tracked.items()
            if not self._has_ended(tracked)
        }

    def _has_ended(self, tracked: _Tracked) -> bool:
        request = tracked.request
        return self._owner.requests.get(request.request_id) is not request or request.is_finished()
