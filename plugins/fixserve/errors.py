"""Errors for the person who runs fixserve, and errors for a server's clients."""

import difflib
import re
from collections.abc import Callable, Iterable
from typing import Any


class FixserveError(Exception):
    """Something the user can put right. The message names the cause and the remedy."""


class ApiError(Exception):
    """Fails one request with an HTTP status and a body in OpenAI's shape."""

    def __init__(
        self, message: str, *, status: int = 500, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


class RequestError(ApiError):
    """Refuses a request with 400 because of one parameter."""

    def __init__(self, param: str | None, message: str, *, code: str = "invalid_value") -> None:
        super().__init__(message, status=400, param=param, code=code)


class ContextFullError(RequestError):
    """Refuses a prompt that leaves no room for a reply. Agents match its code and message."""

    _MESSAGE = re.compile(r"maximum context length is (\d+) tokens\. However, you requested (\d+)")

    def __init__(self, prompt_tokens: int, context_size: int, param: str = "messages") -> None:
        message = (
            f"This model's maximum context length is {context_size} tokens. However, you requested "
            f"{prompt_tokens} tokens. Please reduce the length of the {param}."
        )
        super().__init__(param, message, code="context_length_exceeded")
        self.prompt_tokens = prompt_tokens
        self.context_size = context_size

    @classmethod
    def told_by(cls, message: str) -> "ContextFullError | None":
        """Rebuild the error from its message, or return None for any other message."""
        found = cls._MESSAGE.search(message)
        if found is None:
            return None
        return cls(prompt_tokens=int(found[2]), context_size=int(found[1]))


class ClientLeftError(ApiError):
    """Ends the work on a request whose reply nobody will read."""

    def __init__(self) -> None:
        super().__init__("The client has left.", status=499, code="client_left")


class NoRoomYetError(ApiError):
    """Makes a request wait for memory. It starts over once `may_go_on()` is true."""

    def __init__(self, may_go_on: Callable[[], bool]) -> None:
        super().__init__("The request has to wait for memory.", status=503, code="server_busy")
        self.may_go_on = may_go_on


def printable(text: str) -> str:
    """Escape the characters that could control a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def readable_size(nbytes: float) -> str:
    if nbytes >= 1e9:
        return f"{nbytes / 1e9:.1f} GB"
    if nbytes >= 1e6:
        return f"{nbytes / 1e6:.1f} MB"
    return f"{nbytes / 1e3:.1f} kB"


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return ' Did you mean ...?' for the nearest known name, or nothing if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


class BrokenCallError(ApiError):
    """Ends a stream with a tool call that never closed. Some agents would run a part of it."""

    CODE = "incomplete_tool_call"

    def __init__(self) -> None:
        message = (
            "The model's tool call broke off before it was whole, so it must not be run. Ask "
            "again. If a limit cut it, allow more tokens or ask for a shorter call."
        )
        # After a server's error, agents would ask again without end, and get the same reply.
        super().__init__(message, status=422, code=self.CODE)
