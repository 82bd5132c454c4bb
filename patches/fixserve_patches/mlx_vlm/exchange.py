"""The request that is being served, as the wraps inside the server see it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from fixserve import ApiError


@dataclass
class Exchange:
    """The server turns every exception into its own 500, so ours are also left in `error`.

    Once `begun`, the request has passed all checks and its reply may start.
    """

    body: Mapping[str, Any]
    error: ApiError | None = None
    begun: bool = False


CURRENT: ContextVar[Exchange | None] = ContextVar("exchange", default=None)


@contextmanager
def noting_errors(exchange: Exchange | None) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if exchange is not None:
            exchange.error = error
        raise
