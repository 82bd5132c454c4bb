"""Keeps the journal inside a Python server."""

from collections.abc import Iterator
from contextlib import contextmanager

from fixserve.errors import ApiError
from fixserve.journal.comparing import Conversations
from fixserve.journal.entries import JOURNAL
from fixserve.journal.failures import failure_of
from fixserve.journal.reporting import gateway_pipe, working_on
from fixserve.serving.pipeline import Exchange

_conversations = Conversations()


@contextmanager
def journaled(exchange: Exchange, size: int, from_gateway: str | bytes) -> Iterator[None]:
    """Keep the entry of a request of `size` bytes open. A gateway keeps and numbers its own."""
    if gateway_pipe() is not None:
        with working_on.set(int(from_gateway) if from_gateway.isdigit() else 0):
            yield
        return
    entry = JOURNAL.begin(exchange.request.path, exchange.request.body.get("model"))
    raised = None
    try:
        with working_on.set(entry.number):
            yield
    except Exception as exception:
        raised = exception if isinstance(exception, ApiError) else ApiError("")
        raise
    finally:
        error = exchange.error or raised
        status = error.status if error else exchange.status
        if status and status >= 400:
            entry.failure = failure_of(error or ApiError("", status=status))
        JOURNAL.end(entry, status)
        _conversations.compare(entry, exchange.request, size)


@contextmanager
def noting_a_refusal(path: str) -> Iterator[None]:
    """Add an entry for a request whose body cannot be read, unless a gateway keeps the journal."""
    try:
        yield
    except ApiError as error:
        if gateway_pipe() is None:
            JOURNAL.add_refusal(path, error.status, failure_of(error))
        raise
