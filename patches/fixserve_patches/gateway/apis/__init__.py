"""Anthropic's messages and OpenAI's responses, on top of a server's chat completions.

The gateway translates. This module is what it asks of the fix's part inside the server.
"""

from collections.abc import Callable, Iterator
from typing import Any

from fixserve import ApiError, Chunk, Exchange, ReplyEditor, attached
from fixserve.protocol.paths import Body, replaced
from fixserve.serving.pipeline import Hooks

# Fields of a chat completion. One asks only for the size of its prompt, and the other for the stop
# string that ended it, which then stands in its choice.
COUNT_ONLY, TELL_STOP = "fixserve_count_only", "fixserve_tell_stop"
# More than any stop string has.
LAST_TOKENS = 256


class CountedError(ApiError):
    """Ends a request before anything is computed, with the size of its prompt as the reply."""

    def __init__(self, tokens: int) -> None:
        super().__init__("The prompt was only counted.", status=200)
        self.tokens = tokens

    def body(self) -> dict[str, Any]:
        return {"input_tokens": self.tokens}


class StopTeller(ReplyEditor):
    """Tells which stop string stands in `last_text`, the end of what the model wrote."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self.last_text: Callable[[], str] = lambda: ""

    def edit(self, chunk: Chunk) -> Iterator[bytes]:
        yield chunk.edited(self._told) if chunk.find(b'"stop"') >= 0 else chunk

    def _told(self, reply: Body) -> Body:
        (choice, *_), text = reply.get("choices") or [{}], self.last_text()
        found = [stop for stop in self._stops if stop in text]
        if choice.get("finish_reason") != "stop" or not found:
            return reply
        told: Body = replaced(
            reply, ("choices", 0), choice | {TELL_STOP: max(found, key=text.rfind)}
        )
        return told


def stop_teller(exchange: Exchange | None) -> StopTeller | None:
    """The fix's part inside the server gives it its text."""
    if exchange is None or not exchange.request.body.get(TELL_STOP):
        return None
    stops = exchange.request.body.get("stop")
    return attached(exchange, "stops", lambda: StopTeller(stops if type(stops) is list else []))


def stop_hook(server: str) -> Hooks:
    """For the server's adapter, since the hooks of a fix with layers run in the gateway."""
    return Hooks(id=f"{server}.messages-api", reply_hooks=(stop_teller,))
