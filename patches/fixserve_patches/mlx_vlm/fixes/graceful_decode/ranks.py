"""Recovery on a rank of a cluster, where every rank has to take the same decision.

Each rank applies the retry policy to the requests that all of them run, and they compare their
verdicts in the server's own exchange. Unless those are equal, the server ends as it does unpatched.
"""

from collections.abc import Callable
from typing import Any

from fixserve_patches.mlx.failure import Failure, kind_of, message_of
from fixserve_patches.mlx_vlm.adapter import cluster
from fixserve_patches.mlx_vlm.adapter.cluster import Message
from fixserve_patches.mlx_vlm.adapter.types import ResponseGenerator
from fixserve_patches.mlx_vlm.fixes.graceful_decode.retryable_request import RetryableRequest
from fixserve_patches.mlx_vlm.fixes.graceful_decode.scheduler import Scheduler
from fixserve_patches.shared.retry import Verdict

_VERDICT_KEY = "fixserve_verdict"


class RankScheduler(Scheduler):
    """The scheduler of one rank's generation thread."""

    def __init__(self, owner: ResponseGenerator) -> None:
        super().__init__(owner)
        # A request reaches each rank at its own time. It enters the retry queue only once the
        # server has admitted it, which all ranks do together.
        self._arrived: list[RetryableRequest] = []
        # This rank's verdict on the latest failure, until the ranks have compared theirs.
        self._verdict = ""
        # A rank without this fix would take an added exchange for one of the server's.
        self._are_all_patched = False

    def start(self, queued: Any) -> Any:
        request = RetryableRequest(queued)
        self._arrived.append(request)
        return request.attempt()

    def retries(self, *, is_busy: bool) -> list[Any]:
        for request in self.open_requests():
            if request.failure and not request.failure.kind.is_of_the_device:
                request.fail(request.failure.as_api_error())
        self._note_admissions()
        # The server always says that a rank is busy, so that it never waits for a request.
        return super().retries(is_busy=False)

    def make_room(self, *, keep_own: bool) -> None:
        self._note_admissions()
        super().make_room(keep_own=keep_own)

    def share_outcome(self, step: str, error: Exception | None) -> Exception | None:
        if not self._are_all_patched:
            return error
        messages = self._gather(step, None if error is None else message_of(error))
        return next((RuntimeError(text) for text in messages if text is not None), None)

    def may_repeat(self, step: str, is_undone: bool) -> bool:
        return self._are_all_patched and all(self._gather(step, is_undone))

    def agree_on_schedule(
        self, message: Message, exchange: Callable[[Message], list[Message]]
    ) -> list[Message]:
        """Exchange the server's message, and let it go on if all ranks have the same verdict."""
        is_curable = kind_of(RuntimeError(message["error"])).is_of_the_device
        verdict = self._verdict if is_curable else ""
        self._verdict = ""
        messages = exchange(message | {_VERDICT_KEY: verdict})
        verdicts = [each.get(_VERDICT_KEY) for each in messages]
        self._are_all_patched = None not in verdicts
        if verdict and set(verdicts) == {verdict}:
            return cluster.forgive_error(self._owner, messages)
        return messages

    def _gather(self, topic: str, value: object) -> list[Any]:
        """Return the value of each rank, or raise if one has come here for another topic."""
        messages = cluster.exchange(self._owner, {"phase": topic, "value": value})
        if any(message.get("phase") != topic for message in messages):
            raise RuntimeError("The ranks of the cluster are out of step in a prefill.")
        return [message["value"] for message in messages]

    def _note_admissions(self) -> None:
        arrived = [request for request in self._arrived if not request.is_closed]
        admitted = [request for request in arrived if request.uid is not None or request.failure]
        self._arrived = [request for request in arrived if request not in admitted]
        # The server numbers its sequences in the same order on every rank.
        for request in sorted(admitted, key=lambda request: request.uid or 0):
            request.arrive()
            self._queue.start(request)

    def open_requests(self) -> list[RetryableRequest]:
        arrived = [request for request in self._arrived if not request.is_closed]
        return super().open_requests() + arrived

    def recover(
        self, failed: list[RetryableRequest], failure: Failure
    ) -> Verdict[RetryableRequest]:
        verdict = super().recover(failed, failure)
        retries = [(request.uid, request.recovery) for request in verdict.retried]
        self._verdict = f"{failure.kind.name}: {retries}"
        return verdict
