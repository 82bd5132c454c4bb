"""Keeps the journal inside a Python server."""

from collections.abc import Iterator
from contextlib import contextmanager

from fixserve.journal.comparing import Conversations
from fixserve.journal.entries import JOURNAL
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
    try:
        with working_on.set(entry.number):
            yield
    except Exception as error:
        exchange.status = getattr(error, "status", 500)
        raise
    finally:
        JOURNAL.end(entry, exchange.error.status if exchange.error else exchange.status)
        _conversations.compare(entry, exchange.request, size)
