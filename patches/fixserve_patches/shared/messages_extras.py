"""Provides what Anthropic's Messages need of a Python server, beyond a chat completion.

The gateway asks with private fields: COUNT_ONLY for the size of a prompt alone, TELL_PROMPT_SIZE
for that size at the start of a stream, and TELL_STOP for the stop string that has ended a reply.
"""

from collections.abc import Callable, Iterator
from typing import Any

from fixserve import ApiError, Chunk, Exchange, ReplyEditor, attached
from fixserve.protocol.events import Usage
from fixserve.protocol.openai import usage_object
from fixserve.protocol.paths import Body, at, replaced
from fixserve.protocol.translation import TELL_STOP
from fixserve.serving.pipeline import Hooks, ReplyHook

COUNT_ONLY = "fixserve_count_only"
TELL_PROMPT_SIZE = "fixserve_tell_prompt_size"
# No stop string has this many tokens.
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
        yield chunk.edited(self._with_stop) if chunk.mentions(b'"stop"') else chunk

    def _with_stop(self, reply: Body) -> Body:
        if at(reply, ("choices", 0, "finish_reason")) != "stop":
            return reply
        text = self.last_text()
        found = [stop for stop in self._stops if stop in text]
        if not found:
            return reply
        choice = {
            **reply["choices"][0],
            TELL_STOP: min(found, key=lambda stop: (text.find(stop), len(stop))),
        }
        told: Body = replaced(reply, ("choices", 0), choice)
        return told


def stop_teller(exchange: Exchange | None) -> StopTeller | None:
    """Return the editor of a request that asks for it. The server's fix gives that its text."""
    if exchange is None or not exchange.request.body.get(TELL_STOP):
        return None
    stops = exchange.request.body.get("stop")
    return attached(exchange, "stops", lambda: StopTeller(stops if type(stops) is list else []))


class _PromptSizeTeller(ReplyEditor):
    """Puts the prompt's token counts into the first event of a stream, as far as known."""

    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        self._has_told = False

    def edit(self, chunk: Chunk) -> Iterator[bytes]:
        if self._has_told or not chunk.json.get("choices"):
            yield chunk
            return
        self._has_told = True
        counts = usage_object(Usage(self._usage.prompt, self._usage.cached))
        yield chunk.edited(lambda event: {**event, "usage": event.get("usage") or counts})


def _prompt_size_teller(exchange: Exchange) -> ReplyEditor | None:
    return (
        _PromptSizeTeller(exchange.usage) if exchange.request.body.get(TELL_PROMPT_SIZE) else None
    )


def messages_hooks(server: str, *more: ReplyHook) -> Hooks:
    """Return the hooks for a server's adapter. Those of a fix with layers run in the gateway."""
    return Hooks(id=f"{server}.messages-api", reply_hooks=(stop_teller, _prompt_size_teller, *more))
