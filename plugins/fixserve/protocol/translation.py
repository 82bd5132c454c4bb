"""Holds what the translation of any API to chat completions needs, in both directions."""

import math
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from fixserve.errors import ApiError, BrokenCallError, RequestError
from fixserve.protocol import sse
from fixserve.protocol.chunk import Chunk
from fixserve.protocol.collecting import STREAMED_FROM, GrowingCall, call_as_text, has_broken_off
from fixserve.protocol.dialect import Dialect, error_told_by
from fixserve.protocol.events import Finish, Output, Reasoning, Text, ToolCall, Usage
from fixserve.protocol.fields import field
from fixserve.protocol.paths import Body, at, objects_in

# A chat with this field asks which stop string has ended it. Its choice then has this field too.
TELL_STOP = "fixserve_tell_stop"
# A chat with this field has the model go on with its last message, which is the assistant's.
PREFILL = "fixserve_prefill"
# A chat with this field names tools that its history describes. The template is not given those.
SHOWN_IN_THE_HISTORY = "fixserve_shown_in_the_history"
# A chat with this field keeps its tools in the prompt, even though it may call none.
KEEPS_TOOLS = "fixserve_keeps_tools"

# These are the codes of refusals for what no server would do as it is asked.
UNSUPPORTED = "unsupported"
OUT_OF_RANGE = "out_of_range"

# This is told of each part of a request that no local model can use.
LeftOut = Callable[[str], None]


def new_id(prefix: str) -> str:
    """Return a random id in the style of both APIs."""
    return f"{prefix}_{secrets.token_hex(16)}"


def chat_body(dialect: Dialect, body: Body, own_fields: Collection[str]) -> dict[str, Any]:
    """Return the part of a chat completion that follows in the same way from any API's request.

    Fields that are not the API's own, such as `min_p`, are the server's and go on to it.
    """
    _check_sampling(body)
    chat = {
        name: value
        for name, value in body.items()
        if name not in own_fields and name != "n" and value is not None
    }
    chat |= dialect.as_chat(body)
    strict = [
        tool.get("name") for tool in objects_in(body.get("tools")) if tool.get("strict") is True
    ]
    for tool in chat.get("tools", ()):
        function = tool["function"]
        function["parameters"] = function.get("parameters") or {"type": "object", "properties": {}}
        function["description"] = function.get("description") or ""
        function.pop("strict", None)
        if function["name"] in strict:
            function["strict"] = True
    if body.get("stream"):
        chat["stream_options"] = {"include_usage": True}
    return chat


def with_thinking(request: Body, *, is_on: bool) -> Body:
    """Return a request's variables for the template, with thinking on or off unless they say."""
    own = field(request, "chat_template_kwargs", dict, optional=True) or {}
    return {"enable_thinking": is_on, **own}


def refuse_any_of(request: Body, reasons: Mapping[str, str]) -> None:
    """Refuse a request that sets one of these fields, each of which has why it cannot be obeyed."""
    for name, why in reasons.items():
        if request.get(name):
            raise RequestError(name, f"{name} is not supported: {why}", code=UNSUPPORTED)


def _check_sampling(request: Body) -> None:
    """Refuse what both APIs do. Each server would read such a value in a way of its own."""
    for name, highest in (("temperature", math.inf), ("top_p", 1)):
        value = request.get(name)
        if isinstance(value, (int, float)) and not 0 <= value <= highest:
            expected = "0 or more" if highest == math.inf else f"from 0 to {highest}"
            raise RequestError(name, f"{name} must be {expected}.", code=OUT_OF_RANGE)


class ReplyWriter:
    """Writes the reply to a chat completion in another API, as a stream or whole.

    A short tool call is held back until it is whole, and a long one is streamed. If that breaks
    off, it is never closed and the stream ends with an error, since agents run what they are given.

    A subclass yields its API's events, and reads what the server has told from `usage`,
    `finish_reason`, `stop_string` and `model`. That is the name that the request gave, unless the
    writer `names_servers_model`.
    """

    dialect: Dialect

    def __init__(self, model: object, *, names_servers_model: bool = False) -> None:
        self.model = model
        self.usage = Usage()
        self.finish_reason = ""
        self.stop_string: str | None = None
        self.has_started = False
        self._names_servers_model = names_servers_model
        # This is the latest call, until something else than whitespace follows it.
        self._call: GrowingCall | None = None
        self._is_call_written = False
        self._has_a_broken_call = False

    def translate_whole(self, chunk: Chunk) -> bytes:
        """Return the whole reply for a whole chat completion."""
        for events in (self._read(chunk), self._finish()):
            list(events)  # they build the reply up as they are made
        return sse.encode_json(self.whole())

    def translate_event(self, chunk: Chunk) -> list[bytes]:
        """Return the events for one of a chat's stream. An error in that is raised."""
        if chunk.error and chunk.error.code == BrokenCallError.CODE:
            return []  # `break_off` tells that in this API's way
        if chunk.error:
            raise error_told_by(chunk.json, 500)
        return self._encoded(self._read(chunk))

    def translate_end(self) -> list[bytes]:
        """Return the last events, once the chat's stream has ended."""
        if not self.finish_reason:
            raise ApiError("The reply broke off. Ask again.", status=502)
        return self._encoded(self._finish())

    def translate_refusal(self, chunk: Chunk) -> tuple[int, bytes]:
        """Return the status and the body for a server's error. Its own fields stay."""
        error = error_told_by(chunk.json, chunk.status)
        body = self.dialect.error_body(error)
        if isinstance(own := chunk.json.get("error"), dict):
            body["error"] = self.error_fields(own, body["error"])
        return error.status, sse.encode_json(body)

    def token_count(self, tokens: int) -> Body:
        """Return the reply to a request that only asks for the size of its prompt."""
        return {"input_tokens": tokens}

    def sign_of_life(self) -> list[bytes]:
        """Return events that say nothing new. Some clients' time limits ignore comments."""
        return self._encoded(self._started()) + self._encoded(self.still_working())

    def failure(self, error: ApiError) -> list[bytes]:
        """Return the events that end the stream with this error."""
        return [self.dialect.error_event(error)]

    def error_fields(self, servers: Body, apis: Body) -> Body:
        """Return an error's object, from the server's own and the one that the API has for it."""
        return {**servers, **apis}

    def start(self) -> Iterable[Body]:
        """Yield the events that open a stream."""
        raise NotImplementedError

    def note(self, reply: Body) -> Iterable[Body]:
        """Yield events for what a server has put into its reply beside the model's output."""
        return ()

    def write(self, piece: Output) -> Iterable[Body]:
        """Yield the events for a piece of text or reasoning, or of a tool call.

        Only a call's first piece has its name.
        """
        raise NotImplementedError

    def break_off(self) -> Iterable[Body]:
        """Yield the events that end a call whose arguments will never be whole, or raise."""
        raise BrokenCallError

    def still_working(self) -> Iterable[Body]:
        """Yield an event that says nothing new."""
        raise NotImplementedError

    def end(self) -> Iterable[Body]:
        """Yield the events that close a stream."""
        raise NotImplementedError

    def whole(self) -> Body:
        """Return the reply, once it has ended."""
        raise NotImplementedError

    def _encoded(self, events: Iterable[Body]) -> list[bytes]:
        return [self.dialect.encode(event) for event in events]

    def _started(self) -> Iterator[Body]:
        if not self.has_started:
            self.has_started = True
            yield from self.start()

    def _read(self, chunk: Chunk) -> Iterator[Body]:
        self.usage = chunk.usage or self.usage
        if self._names_servers_model and isinstance(chunk.json.get("model"), str):
            self.model = chunk.json["model"]
        yield from self._started()
        yield from self.note(chunk.json)
        for event in chunk.content:
            if isinstance(event, ToolCall):
                yield from self._add_to_a_call(event, may_stream=not chunk.is_whole)
            elif isinstance(event, (Text, Reasoning)):
                # Space between the pieces of calls does not end them.
                if event.text.strip():
                    yield from self._end_call()
                if self._call is None:
                    yield from self.write(event)
            elif isinstance(event, Finish):
                self.finish_reason = event.reason
                self.stop_string = at(chunk.json, ("choices", 0, TELL_STOP))

    def _add_to_a_call(self, piece: ToolCall, *, may_stream: bool) -> Iterator[Body]:
        if self._call is None or self._call.index != piece.index:
            yield from self._end_call()
            self._call = GrowingCall(piece)
        self._call.add(piece)
        if self._is_call_written:
            yield from self.write(ToolCall(None, "", piece.arguments)) if piece.arguments else ()
        elif may_stream and self._call.name and self._call.length >= STREAMED_FROM:
            self._is_call_written = True
            yield from self.write(self._call.joined)

    def _end_call(self) -> Iterator[Body]:
        if self._call is None:
            return
        call = self._call.joined
        if not call.arguments and self.finish_reason != "length":
            call = replace(call, arguments="{}")
        if not self._is_call_written:
            yield from self.write(call_as_text(call) if has_broken_off(call) else call)
        elif has_broken_off(call):
            self._has_a_broken_call = True
            yield from self.break_off()
        self._call = None
        self._is_call_written = False

    def _finish(self) -> Iterator[Body]:
        yield from self._end_call()
        if self._has_a_broken_call:
            self.finish_reason = "length"
        yield from self.end()
