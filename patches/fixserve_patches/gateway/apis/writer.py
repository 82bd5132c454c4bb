"""What writes a reply in one API. Servers import this, so it needs nothing of the gateway."""

import secrets
from collections.abc import Iterator

from fixserve.protocol.events import Reasoning, Text, ToolCall, Usage
from fixserve.protocol.paths import Body


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


class Writer:
    """Writes one reply in an API. A stream gets the events that the methods give."""

    def start(self) -> Iterator[Body]:
        raise NotImplementedError

    def write(self, piece: Text | Reasoning | ToolCall) -> Iterator[Body]:
        """A call comes whole."""
        raise NotImplementedError

    def note_model(self, name: str) -> None:
        """Hears which model the server says has answered."""

    def still_working(self) -> Iterator[Body]:
        raise NotImplementedError

    def end(self, reason: str, stop: str | None, usage: Usage) -> Iterator[Body]:
        raise NotImplementedError

    def whole(self) -> Body:
        """The reply, once it has ended."""
        raise NotImplementedError
