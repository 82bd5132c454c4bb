"""Writes a reply of OpenAI's Responses.

Each event is first made with only what is particular to it. It is then completed: it gets the
fields that follow from the rest, and calls get the client's own names and kinds back. Events that a
server has written itself can be completed too.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

from fixserve.errors import ApiError
from fixserve.protocol import sse
from fixserve.protocol.events import Output, Text, ToolCall, Usage
from fixserve.protocol.paths import Body, at, objects_in, text_of
from fixserve.protocol.responses import Responses
from fixserve.protocol.responses.echo import echo_of
from fixserve.protocol.responses.request import only_reads
from fixserve.protocol.responses.tools import GrowingFreeText, Tools
from fixserve.protocol.translation import ReplyWriter, new_id

_FINISHED = ("completed", "incomplete")
_ASK_FOR_A_SUMMARY = ("summary", "generate_summary")
_CUSTOM_INPUT = "response.custom_tool_call_input"
_PART_OF = {"message": "output_text", "reasoning": "reasoning_text"}
_ITEM_DEFAULTS: dict[object, Body] = {
    "message": {"role": "assistant", "status": "completed", "content": []},
    "reasoning": {"summary": []},
}
_USAGE_DETAILS: dict[str, Body] = {
    "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 0},
}


class ResponseWriter(ReplyWriter):
    """Writes the response to `request`, and hands it to `keep` once it has finished.

    Reasoning is also given as its own summary, if the request asks for one or it `has_summaries`.
    """

    dialect: Responses = Responses()

    def __init__(
        self,
        model: object,
        request: Body,
        tools: Tools,
        keep: Callable[[Body], None],
        *,
        names_servers_model: bool = False,
        has_summaries: bool = False,
    ) -> None:
        super().__init__(model, names_servers_model=names_servers_model)
        self._echo = echo_of(request)
        # No server can do without a first token, so that is left out here.
        self._is_empty = only_reads(request)
        self._tools = tools
        self._keep = keep
        is_asked_for = any(at(request, ("reasoning", name)) for name in _ASK_FOR_A_SUMMARY)
        self._has_summaries = has_summaries or is_asked_for
        self._id = new_id("resp")
        self._created_at = int(time.time())
        self._output: list[Body] = []
        # These are the item that is open, and the pieces of its text so far.
        self._open_item: dict[str, Any] = {}
        self._pieces: list[str] = []
        self._timings: Body = {}
        # The rest is about the events that the client has got.
        self._latest_response: Body = {}
        self._next_number = 0
        self._index_of_item: dict[object, int] = {}
        self._custom_calls: dict[object, GrowingFreeText] = {}

    def start(self) -> Iterator[Body]:
        response = {"id": self._id, "status": "in_progress"}
        yield from self._event("created", response=response)
        yield from self._event("in_progress", response=response)

    def note(self, reply: Body) -> Iterator[Body]:
        if reply.get("timings"):
            self._timings = {"timings": reply["timings"]}
        if "prompt_progress" in reply:
            for event in self.still_working():
                yield {**event, "prompt_progress": reply["prompt_progress"]}

    def write(self, piece: Output) -> Iterator[Body]:
        if self._is_empty:
            return
        if isinstance(piece, ToolCall):
            if piece.name or self._open_item.get("type") != "function_call":
                call = {"id": new_id("fc"), "call_id": new_id("call"), "name": piece.name}
                yield from self._open({"type": "function_call", **call, "arguments": ""})
            self._pieces.append(piece.arguments)
            yield from self._event("function_call_arguments.delta", delta=piece.arguments)
            return
        kind = "message" if isinstance(piece, Text) else "reasoning"
        if self._open_item.get("type") != kind:
            identifier = new_id("msg" if kind == "message" else "rs")
            yield from self._open({"type": kind, "id": identifier, "content": []})
            yield from self._event("content_part.added", part={"type": _PART_OF[kind], "text": ""})
        self._pieces.append(piece.text)
        yield from self._event(f"{_PART_OF[kind]}.delta", delta=piece.text, **self._timings)

    def still_working(self) -> Iterator[Body]:
        if self._latest_response.get("status") == "in_progress":
            event = {"type": "response.in_progress", "response": self._latest_response}
            yield self._numbered(event)

    def end(self) -> Iterator[Body]:
        is_cut = self.finish_reason == "length" and not self._is_empty
        is_item_whole = not is_cut or self._open_item.get("type") == "function_call"
        yield from self._close("completed" if is_item_whole else "incomplete")
        status = "incomplete" if is_cut else "completed"
        written = Usage() if self._is_empty else self.usage
        messages = [item for item in self._output if item["type"] == "message"]
        response = {
            "id": self._id,
            "status": status,
            "completed_at": None if is_cut else int(time.time()),
            "incomplete_details": None,
            "output": self._output,
            "output_text": "".join(text_of(item["content"]) for item in messages),
            "usage": {
                "input_tokens": self.usage.prompt,
                "input_tokens_details": {"cached_tokens": self.usage.cached},
                "output_tokens": written.generated,
                "output_tokens_details": {"reasoning_tokens": written.reasoning},
            },
            **self._timings,
        }
        yield from self._event(status, response=response, **self._timings)

    def whole(self) -> Body:
        return self._latest_response

    def token_count(self, tokens: int) -> Body:
        return {"object": "response.input_tokens", "input_tokens": tokens}

    def translate_end(self) -> list[bytes]:
        return [*super().translate_end(), sse.DONE]  # Open Responses asks for that mark

    def sign_of_life(self) -> list[bytes]:
        return super().sign_of_life() or [sse.KEEPALIVE]

    def failure(self, error: ApiError) -> list[bytes]:
        """Return two events. Codex reads only the first, and the SDKs raise at the second."""
        events = []
        if self._latest_response:
            code = error.code if error.code == "context_length_exceeded" else "server_error"
            failed = {"status": "failed", "error": {"code": code, "message": str(error)}}
            events.append(
                {"type": "response.failed", "response": {**self._latest_response, **failed}}
            )
        events.append(self.dialect.error_as_event(error))
        return self._encoded(map(self._numbered, events))

    def error_fields(self, servers: Body, apis: Body) -> Body:
        return {**servers, **apis, "type": servers.get("type") or apis["type"]}

    def completed_response(self, given: Body) -> Body:
        """Return a response with all the fields that the API requires."""
        defaults: dict[str, Any] = {
            "object": "response",
            "created_at": self._created_at,
            "model": self.model,
            **dict.fromkeys(("completed_at", "incomplete_details", "error", "usage")),
            **self._echo,
        }
        if given.get("status") == "incomplete":
            defaults["incomplete_details"] = {"reason": "max_output_tokens"}
        response = _filled(given, defaults)
        response |= {name: self._echo[name] for name in ("tools", "tool_choice")}
        response["output"] = [
            self._completed_item(each) for each in objects_in(given.get("output"))
        ]
        if given.get("usage"):
            response["usage"] = _completed_usage(given["usage"])
        if given.get("status") in _FINISHED:
            self._keep(response)
        self._latest_response = response
        return response

    def completed_events(self, given: Body) -> Iterator[Body]:
        """Yield an event with all the fields that the API requires, or what stands for it."""
        event = dict(given)
        kind = str(event.get("type"))
        item = event.get("item") or {}
        item_id = event.get("item_id") or item.get("id") or item.get("call_id")
        if item_id is not None:
            index = self._index_of_item.setdefault(item_id, len(self._index_of_item))
            event.setdefault("output_index", index)
        if item_id in self._custom_calls and "function_call_arguments" in kind:
            if text := self._custom_calls[item_id].add(event.get("delta") or ""):
                place = {"item_id": item_id, "output_index": event["output_index"]}
                yield self._numbered({"type": f"{_CUSTOM_INPUT}.delta", **place, "delta": text})
            return
        if isinstance(event.get("response"), dict):
            event["response"] = self.completed_response(event["response"])
            if event["response"].get("status") == "incomplete":
                event["type"] = "response.incomplete"
        elif item:
            event["item"] = self._completed_item(item)
            if self._tools.is_custom(item):
                streamed = self._custom_calls.setdefault(item_id, GrowingFreeText())
                if kind.endswith(".done"):
                    yield from self._rest_of_custom_input(event, streamed.length)
        elif ".function_call" not in kind and kind != "error":
            event.setdefault("summary_index" if "summary" in kind else "content_index", 0)
            if ".output_text." in kind:
                event.setdefault("logprobs", [])
            if isinstance(event.get("part"), dict):
                event["part"] = _completed_part(event["part"])
        yield self._numbered(event)

    def _event(self, kind: str, **fields: object) -> Iterator[Body]:
        event = {"type": f"response.{kind}", **fields}
        if self._open_item and "item" not in fields:
            event["item_id"] = self._open_item["id"]
        return self.completed_events(event)

    def _open(self, item: Body) -> Iterator[Body]:
        yield from self._close("completed")
        self._open_item = {**item, "status": "in_progress"}
        yield from self._event("output_item.added", item=self._open_item)

    def _close(self, status: str) -> Iterator[Body]:
        if not self._open_item:
            return
        item = {**self._open_item, "status": status}
        text = "".join(self._pieces)
        if item["type"] == "function_call":
            item["arguments"] = text
            yield from self._event(
                "function_call_arguments.done", name=item["name"], arguments=text
            )
        else:
            part = {"type": _PART_OF[item["type"]], "text": text}
            item["content"] = [part]
            yield from self._event(f"{part['type']}.done", text=text)
            yield from self._event("content_part.done", part=part)
        if item["type"] == "reasoning" and self._has_summaries:
            item["summary"] = [{"type": "summary_text", "text": text}]
        self._output.append(item)
        yield from self._event("output_item.done", item=item)
        self._open_item = {}
        self._pieces = []

    def _numbered(self, event: dict[str, Any]) -> Body:
        event["sequence_number"] = self._next_number
        self._next_number += 1
        return event

    def _completed_item(self, given: Body) -> Body:
        item = _filled(self._tools.restored(given), _ITEM_DEFAULTS.get(given.get("type"), {}))
        if isinstance(item.get("content"), list):
            item["content"] = [_completed_part(part) for part in objects_in(item["content"])]
        return item

    def _rest_of_custom_input(self, done: Body, sent: int) -> Iterator[Body]:
        item = done["item"]
        place = {"item_id": item.get("id", item["call_id"]), "output_index": done["output_index"]}
        if rest := item["input"][sent:]:
            yield self._numbered({"type": f"{_CUSTOM_INPUT}.delta", **place, "delta": rest})
        yield self._numbered({"type": f"{_CUSTOM_INPUT}.done", **place, "input": item["input"]})


def _filled(given: Body, defaults: Body) -> dict[str, Any]:
    """Return an object with defaults for the fields that it lacks. Null counts as missing."""
    missing = {name: value for name, value in defaults.items() if given.get(name) is None}
    return {**given, **missing}


def _completed_part(part: Body) -> Body:
    is_text = part.get("type") == "output_text"
    return _filled(part, {"annotations": [], "logprobs": []}) if is_text else part


def _completed_usage(given: Body) -> Body:
    usage = _filled(given, {"input_tokens": 0, "output_tokens": 0})
    for name, defaults in _USAGE_DETAILS.items():
        usage[name] = _filled(usage.get(name) or {}, defaults)
    return _filled(usage, {"total_tokens": usage["input_tokens"] + usage["output_tokens"]})
