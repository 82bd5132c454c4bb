"""The policy after a batch has failed, which every MLX server and app follows.

`Recovery` says how one piece of work is tried again, and when to give up on it. `RetryQueue` says
which requests run next, and which one is to blame. Neither knows of MLX or of any server:

    queue.start(request)
    verdict = queue.after_failure(queue.running, Fault(Kind.WATCHDOG), usual_step=2048)
    while request := queue.start_next():
        ...  # hand it to the server again
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Generic, TypeVar
from weakref import WeakSet

# In smaller steps a prefill gets slower, most of all on a mixture of experts.
EFFICIENT_STEP = 256
SMALLEST_STEP = 32
_MOST_GPU_RESETS = 3

_arrivals = itertools.count()


class Kind(Enum):
    """The kinds of failure that each have their own cure."""

    WATCHDOG = "GPU timeout"
    OUT_OF_MEMORY = "lack of memory"
    INTERRUPTED = "GPU reset"
    CORRUPT = "corrupt output"
    OTHER = "failure"

    @property
    def is_of_the_device(self) -> bool:
        """Return whether the device is the cause, so the request and its KV cache are sound."""
        return self not in (Kind.CORRUPT, Kind.OTHER)


@dataclass(frozen=True)
class Fault:
    """Holds what the policy needs to know of a failure."""

    kind: Kind
    # The sequence whose output was corrupt, if that is known.
    uid: int | None = None
    # Whether the work that failed has already had every cure.
    is_final: bool = False


def smaller_step(step: int) -> int:
    """Return the step to try after this one. Few tries are best, as macOS counts GPU errors."""
    power_of_two = 1 << ((step - 1).bit_length() - 1)
    if step > EFFICIENT_STEP:
        return max(power_of_two // 2, EFFICIENT_STEP)
    return max(power_of_two, SMALLEST_STEP)


@dataclass
class Recovery:
    """Says how to try a piece of work again, after the failures that it has had.

    `step` bounds its prefill step. A `cold` attempt takes nothing from a cache, and only after
    corrupt output are its caches discarded. When memory runs out, other conversations' caches
    leave it first, and its own only once `keeps_own_cache` is False.
    """

    step: int | None = None
    cold: bool = False
    was_corrupt: bool = False
    keeps_own_cache: bool = True
    _failures: int = 0
    _gpu_resets: int = 0
    _delivered: int = 0

    def goes_on_after(self, kind: Kind, step: int, delivered: int = 0) -> bool:
        """Plan the next attempt, or return False to give up.

        The one that failed read `step` tokens at a time, and the client has `delivered` tokens.
        """
        if not kind.is_of_the_device:
            return self._goes_on_cold(kind)
        if delivered > self._delivered:  # a reply that gets further each time is never given up
            self._delivered = delivered
            self._failures = 0
            self._gpu_resets = 0
        if kind is Kind.INTERRUPTED:
            self._gpu_resets += 1
            return self._gpu_resets <= _MOST_GPU_RESETS
        self._failures += 1
        if step <= EFFICIENT_STEP and self._failures == 1:
            return True  # a passing error should not make a prefill slow
        # Once there are tokens, the prompt has been read in steps of this size.
        smallest = EFFICIENT_STEP if delivered else SMALLEST_STEP
        if step > smallest:
            self.step = smaller_step(step)
            return True
        if kind is Kind.OUT_OF_MEMORY and self.keeps_own_cache:
            self.keeps_own_cache = False
            return True
        return False

    def _goes_on_cold(self, kind: Kind) -> bool:
        if kind is Kind.CORRUPT:
            was_tried = self.was_corrupt
            self.was_corrupt = True
        else:
            was_tried = self.cold
        self.cold = True
        return not was_tried


class Retryable:
    """A request, across every attempt at it."""

    def __init__(self) -> None:
        self.arrive()
        self.recovery = Recovery()
        # The tokens that its client has.
        self.delivered: list[int] = []
        # The server's id for the sequence of its present attempt.
        self.uid: int | None = None
        self.interruptions = 0

    def arrive(self) -> None:
        """Make this the newest request."""
        self.arrival = next(_arrivals)


R = TypeVar("R", bound=Retryable)


@dataclass(frozen=True)
class Verdict(Generic[R]):
    """Says what a server has to do after a failure."""

    # These are waiting in the queue again.
    retried: list[R]
    # This one has left the queue, and is to get the error.
    refused: R | None
    # Whether every KV cache in memory is discarded, and none of them saved.
    discards_caches: bool
    # Unless this is None, all KV caches leave memory except those of these requests.
    evicts_all_but: list[R] | None


class RetryQueue(Generic[R]):
    """Decides which requests may run, and which one is to blame for a failure.

    Any request in a failed batch may be the cause. So these suspects run one at a time, until one
    is refused, which clears the others. The caller supplies any lock.
    """

    def __init__(self) -> None:
        self.running: list[R] = []
        self.waiting: list[R] = []
        # A suspect stays one if it is removed and added again.
        self._suspects: WeakSet[R] = WeakSet()

    @property
    def accepts_new(self) -> bool:
        """Return whether a request that has just arrived may start at once."""
        return not self.waiting and not self._is_running_a_suspect() and not self._is_hindered()

    @property
    def largest_step(self) -> int | None:
        """The largest prefill step that all running requests allow, or None for any."""
        steps = [request.recovery.step for request in self.running]
        return min((step for step in steps if step is not None), default=None)

    def start(self, request: R) -> None:
        """Note that a request runs, without having waited here."""
        self.running.append(request)

    def add(self, request: R) -> None:
        """Have a request wait until `start_next` gives it."""
        self.waiting.append(request)

    def remove_if(self, has_ended: Callable[[R], bool]) -> None:
        """Forget the requests that have ended, whether they were running or waiting."""
        self.running = [request for request in self.running if not has_ended(request)]
        self.waiting = [request for request in self.waiting if not has_ended(request)]

    def remove(self, request: R) -> None:
        """Forget one request."""
        self.remove_if(lambda other: other is request)

    def start_next(self, *, is_busy: bool = False) -> R | None:
        """Return the waiting request that may run now, if any, and note that it runs.

        A server `is_busy` if it is computing something that this queue may not know of.
        """
        if not self.waiting or self._is_running_a_suspect():
            return None
        request = min(self.waiting, key=self._place_in_line)
        if request in self._suspects and (self.running or is_busy):
            return None
        if not request.interruptions and self._is_hindered():
            return None
        self.waiting.remove(request)
        self.start(request)
        return request

    def after_failure(self, interrupted: Iterable[R], fault: Fault, usual_step: int) -> Verdict[R]:
        """Queue the running requests that a failure has interrupted, and say what else to do.

        `usual_step` is the server's prefill step.
        """
        were_running = list(self.running)
        retried = list(interrupted)
        for request in retried:
            request.interruptions += 1
            self.running.remove(request)
            self.add(request)

        named = [each for each in retried if fault.uid is not None and each.uid == fault.uid]
        suspects = named or retried
        self._suspects.update(suspects)
        refused = None
        is_cause_known = len(suspects) == 1 and (bool(named) or len(were_running) == 1)
        if is_cause_known and not _goes_on(suspects[0], fault, usual_step):
            refused = suspects[0]
            retried.remove(refused)
            self.remove(refused)
            self._suspects.clear()

        kept = None
        if fault.kind is Kind.OUT_OF_MEMORY:
            kept = [request for request in were_running if request.recovery.keeps_own_cache]
        # A prompt's checkpoints are saved before its first token can show that they are bad.
        discards_caches = fault.kind is Kind.CORRUPT
        return Verdict(retried, refused, discards_caches, evicts_all_but=kept)

    def _place_in_line(self, request: R) -> tuple[int, int]:
        """Put the suspects first, and of those the newest, which is the likeliest cause."""
        if request in self._suspects:
            return 0, -request.arrival
        return 1, request.arrival

    def _is_running_a_suspect(self) -> bool:
        return any(request in self._suspects for request in self.running)

    def _is_hindered(self) -> bool:
        """Return whether a running request has been interrupted more than once.

        New ones then wait, or a client that keeps sending a bad one would let no other finish.
        """
        return any(request.interruptions > 1 for request in self.running)


def _goes_on(request: Retryable, fault: Fault, usual_step: int) -> bool:
    if fault.is_final:
        return False
    step = request.recovery.step or usual_step
    return request.recovery.goes_on_after(fault.kind, step, len(request.delivered))
