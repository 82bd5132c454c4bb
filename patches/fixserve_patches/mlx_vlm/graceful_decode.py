"""An exception in a batch fails only the request that causes it."""

from collections import deque
from typing import Any

from fixserve import Fix, Wrap, record
from fixserve_patches.mlx_shared.processors import steering
from fixserve_patches.mlx_vlm.ticket import ID, Ticket
from fixserve_patches.mlx_vlm.upstream import RESPONDER, STAGED, Wrapped


class _Scheduler:
    """Belongs to one generation thread. Suspects run one at a time, until one fails alone."""

    def __init__(self) -> None:
        self.running: list[Ticket] = []
        self.waiting: deque[Ticket] = deque()

    def settle(self) -> None:
        failed = [ticket for ticket in self.running if ticket.failure and not ticket.finished]
        self.running = [t for t in self.running if not (t.failure or t.finished)]
        for ticket in failed:  # leaves the newest, the likeliest cause, at the front
            assert ticket.failure is not None
            if ticket.alone:
                record(
                    ticket.failure.fix_id, "refused", f"one request after a {ticket.failure.kind}"
                )
                ticket.fail(ticket.failure.as_api_error())
                for neighbour in self.waiting:
                    neighbour.alone = False
            else:
                record(ticket.failure.fix_id, "retried", f"a request after a {ticket.failure.kind}")
                ticket.alone = True
                self.waiting.appendleft(ticket)

    def retries(self, idle: bool) -> list[Ticket]:
        due: list[Ticket] = []
        while self.waiting and not any(ticket.alone for ticket in (*self.running, *due)):
            if self.waiting[0].alone and (due or not idle):
                break
            due.append(self.waiting.popleft())
        return due

    @property
    def admits_new(self) -> bool:
        return not self.waiting and not any(t.alone or t.attempts > 2 for t in self.running)


def _scheduler_of(responder: Any) -> _Scheduler:
    if "fixserve_scheduler" not in vars(responder):
        responder.fixserve_scheduler = _Scheduler()
    scheduler: _Scheduler = responder.fixserve_scheduler
    return scheduler


def _collect(wrapped: Wrapped, responder: Any, /, *, active: bool, **kwargs: Any) -> Any:
    scheduler = _scheduler_of(responder)
    scheduler.settle()
    requests, should_stop = [], False
    if not (tickets := scheduler.retries(idle=not active)) and scheduler.admits_new:
        arrived, should_stop = wrapped(active=active, **kwargs)
        # A reply that can be paused has a queue of the server's own making.
        requests = [request for request in arrived if getattr(request, "session", None)]
        tickets = [Ticket(r) for r in arrived if not getattr(r, "session", None)]
    scheduler.running += tickets
    return [*requests, *(ticket.attempt() for ticket in tickets)], should_stop


def _cancellations(wrapped: Wrapped, responder: Any, /) -> set[int]:
    scheduler, cancelled = _scheduler_of(responder), set(wrapped())
    for ticket in [*scheduler.running, *scheduler.waiting]:
        if ticket.number in cancelled:
            ticket.fail(None)
        if ticket.finished and ticket in scheduler.waiting:
            scheduler.waiting.remove(ticket)
        elif ticket.number in cancelled and ticket.uid is not None and not ticket.failure:
            cancelled.add(ticket.uid)
    return cancelled


def _make_processors(wrapped: Wrapped, responder: Any, /, args: Any, *more: Any, **kw: Any) -> Any:
    processors = wrapped(args, *more, **kw)
    if (delivered := getattr(args, "fixserve_delivered", None)) and responder.draft_model is None:
        processors.append(steering(delivered))
    return processors


def _run(wrapped: Wrapped, responder: Any, /) -> None:
    try:
        wrapped()
    finally:  # the model is being unloaded, or a failure was the thread's last act
        scheduler = _scheduler_of(responder)
        for ticket in (t for t in (*scheduler.running, *scheduler.waiting) if not t.finished):
            stopped = RuntimeError("The model was unloaded. Send the request again.")
            ticket.fail(ticket.failure.as_api_error() if ticket.failure else stopped)


FIX = Fix(
    id=ID,
    symptom="One exception while generating fails every request in the batch.",
    remedy=(
        "Runs the interrupted requests again one at a time, each from where it stopped. The one "
        "that fails alone gets an error."
    ),
    affects=STAGED,
    serving=True,
    wraps=(
        Wrap(f"{RESPONDER}._collect_pending_requests", _collect, parameters=("active",)),
        Wrap(f"{RESPONDER}._drain_cancellations", _cancellations),
        Wrap(f"{RESPONDER}._make_logits_processors", _make_processors, parameters=("args",)),
        Wrap(f"{RESPONDER}._run", _run),
    ),
)
