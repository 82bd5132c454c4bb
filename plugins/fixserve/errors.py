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
    """A prompt that leaves no room for a reply. Agents know it by its code and its words."""

    _WORDS = re.compile(r"maximum context length is (\d+) tokens\. However, you requested (\d+)")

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
        found = cls._WORDS.search(message)
        return cls(int(found[2]), int(found[1])) if found else None


class ClientLeftError(ApiError):
    """Ends the work on a request whose reply nobody will read."""

    def __init__(self) -> None:
        super().__init__("The client has left.", status=499, code="client_left")


class NoRoomYetError(ApiError):
    """Has a request taken up again from its start, once it `may_go_on`."""

    def __init__(self, may_go_on: Callable[[], bool]) -> None:
        super().__init__("The request has to wait for memory.", status=503, code="server_busy")
        self.may_go_on = may_go_on


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def readable_size(nbytes: float) -> str:
    unit, scale = next(((u, s) for u, s in (("GB", 1e9), ("MB", 1e6)) if nbytes >= s), ("kB", 1e3))
    return f"{nbytes / scale:.1f} {unit}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return ' Did you mean ...?' for the nearest known name, or nothing if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
