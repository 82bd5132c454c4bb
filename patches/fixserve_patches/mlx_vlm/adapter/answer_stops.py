"""Ends a chat at a stop sequence in its answer alone, as the server's own /v1/messages does.

A chat's `stop` would also end it in the reasoning or in a tool call.
"""

from collections.abc import Iterator

from fixserve import Chunk, Exchange, ReplyEditor, attached
from fixserve.protocol.paths import Body, at, replaced, without
from fixserve.protocol.translation import TELL_STOP
from fixserve_patches.shared.stop_strings import StopStringBuffer

# The gateway sends the stop sequences in this field of a chat completion.
ANSWER_STOPS = "fixserve_answer_stops"


class AnswerStops(ReplyEditor):
    """Cuts the answer before the first stop sequence. What the model writes after it is dropped."""

    def __init__(self, stops: list[str]) -> None:
        self.buffer = StopStringBuffer(stops)

    def edit(self, chunk: Chunk) -> Iterator[bytes]:
        yield chunk.edited(self._cut) if chunk.json.get("choices") else chunk

    def _cut(self, reply: Body) -> Body:
        choice = dict(reply["choices"][0])
        name = "message" if "message" in choice else "delta"
        message = dict(choice.get(name) or {})
        is_last = bool(choice.get("finish_reason"))
        text = self.buffer.take(at(message, ("content",)) or "", last=is_last)
        if text or message.get("content"):
            message["content"] = text
        if self.buffer.stopped:
            message = without(message, "tool_calls")
            if is_last:
                choice |= {"finish_reason": "stop", TELL_STOP: self.buffer.found}
        cut: Body = replaced(reply, ("choices", 0), {**choice, name: message})
        return cut


def answer_stops(exchange: Exchange | None) -> AnswerStops | None:
    """Return the editor of a request that has such stop sequences."""
    given = exchange.request.body.get(ANSWER_STOPS) if exchange else None
    if not isinstance(given, list):
        return None
    stops = [stop for stop in given if stop and isinstance(stop, str)]
    return attached(exchange, "answer_stops", lambda: AnswerStops(stops))
