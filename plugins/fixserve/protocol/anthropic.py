"""Anthropic's messages."""

import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from fixserve.errors import ApiError, ContextFullError
from fixserve.protocol.dialect import Dialect, Schemas
from fixserve.protocol.events import Event, Finish, Reasoning, Text, ToolCall, Usage
from fixserve.protocol.openai import chat_request, image_part, parts_of, tool_call
from fixserve.protocol.paths import Body, Path, objects_in

_COUNTS = {"input_tokens": "computed", "cache_read_input_tokens": "cached"}
_COUNTS["output_tokens"] = "generated"
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_ERROR_TYPES |= {413: "request_too_large", 429: "rate_limit_error"}
_compact = partial(json.dumps, separators=(",", ":"), ensure_ascii=False)


class Anthropic(Dialect):
    is_chat = names_events = True
    limit_names: ClassVar[Sequence[str]] = ("max_tokens",)
    counts: ClassVar[Mapping[Path, str]] = {
        (*outer, "usage", name): _COUNTS[name] for outer in ((), ("message",)) for name in _COUNTS
    }

    def schemas(self, body: Body) -> Schemas:
        for index, tool in enumerate(objects_in(body.get("tools"))):
            yield str(tool.get("name")), ("tools", index, "input_schema")

    def as_chat(self, body: Body) -> Body:
        system = [{"role": "system", "content": _parts(body.get("system"))}]
        turns = [turn for message in body["messages"] for turn in _turns(message)]
        functions: list[Body] = [
            {"name": tool.get("name", ""), "description": tool.get("description", "")}
            | {"parameters": tool.get("input_schema", {})}
            for tool in body.get("tools") or ()
        ]
        messages = turns if body.get("system") is None else [*system, *turns]
        return chat_request(body, messages, functions, body.get("output_config"))

    def with_messages(self, body: Body, messages: Sequence[Body]) -> Body:
        has_system = bool(messages) and messages[0]["role"] == "system"
        others = {name: value for name, value in body.items() if name != "system"}
        system = {"system": _blocks(messages[0].get("content"))} if has_system else {}
        return others | system | {"messages": [*map(_message, messages[has_system:])]}

    def prefilled(self, body: Body, reasoning: str, content: str) -> Body | None:
        messages = [*body["messages"], {"role": "assistant", "content": content}]
        return None if reasoning else {**body, "messages": messages}

    def content(self, reply: Body) -> Iterator[Event]:
        delta, opened = reply.get("delta") or {}, reply.get("content_block") or {}
        for index, block in enumerate(objects_in(reply.get("content")) or [delta]):
            if block.get("thinking"):
                yield Reasoning(block["thinking"])
            if block.get("text"):
                yield Text(block["text"])
            if block.get("type") == "tool_use":
                yield ToolCall(index, block["name"], json.dumps(block["input"]))
        if opened.get("name") or delta.get("partial_json"):
            name, arguments = opened.get("name", ""), delta.get("partial_json", "")
            yield ToolCall(reply.get("index"), name, arguments)
        if reason := delta.get("stop_reason") or reply.get("stop_reason"):
            yield Finish({"max_tokens": "length", "tool_use": "tool_calls"}.get(reason, "stop"))
        elif reply.get("type") == "content_block_stop":
            yield Finish()

    def written(
        self, body: Body, seen: Sequence[Body], text: str, usage: Usage, cut: bool
    ) -> list[bytes]:
        ending = {"stop_reason": "max_tokens" if cut else "end_turn", "stop_sequence": None}
        used = {"input_tokens": usage.prompt, "output_tokens": usage.generated}
        message = {"id": f"msg_{secrets.token_hex(16)}", "type": "message", "role": "assistant"}
        start = {**message, "model": body.get("model", ""), "content": [], "usage": used}
        if not body.get("stream"):
            whole = {**start, **ending, "content": [{"type": "text", "text": text}]}
            return [json.dumps(whole).encode()]
        blocks = [event["content_block"]["type"] for event in seen if "content_block" in event]
        events: list[Body] = [] if seen else [{"type": "message_start", "message": start}]
        if "text" not in blocks:
            block = {"index": len(blocks), "content_block": {"type": "text", "text": ""}}
            events.append({"type": "content_block_start", **block})
            blocks.append("text")
        delta = {"index": blocks.index("text"), "delta": {"type": "text_delta", "text": text}}
        events.append({"type": "content_block_delta", **delta})
        events += ({"type": "content_block_stop", "index": index} for index in range(len(blocks)))
        events.append({"type": "message_delta", "delta": ending, "usage": used})
        return [*map(self.encode, (*events, {"type": "message_stop"}))]

    def error_body(self, error: ApiError) -> dict[str, Any]:
        usual = "api_error" if error.status >= 500 else "invalid_request_error"
        found = error.body()["error"] | {"type": _ERROR_TYPES.get(error.status, usual)}
        if isinstance(error, ContextFullError):
            sizes = f"{error.prompt_tokens} tokens > {error.context_size} maximum"
            found["message"] = f"prompt is too long: {sizes}"
        return {"type": "error", "error": found}


def _turns(message: Body) -> Iterator[Body]:
    blocks = message.get("content")
    if not isinstance(blocks, list):
        yield message
        return
    texts = _parts([block for block in blocks if block["type"] in ("text", "image")])
    uses = (block for block in blocks if block["type"] == "tool_use")
    calls = [tool_call(use["id"], use["name"], _compact(use["input"])) for use in uses]
    reasoning = "".join(block.get("thinking", "") for block in blocks)
    extras = {"reasoning_content": reasoning, "tool_calls": calls}
    if texts or any(extras.values()):
        given = {name: value for name, value in extras.items() if value}
        yield {"role": message["role"], "content": texts or "", **given}
    for block in (block for block in blocks if block["type"] == "tool_result"):
        result = _parts(block.get("content"))
        yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": result}


def _parts(content: Any) -> str | list[Body]:
    return [*map(_part, content)] if isinstance(content, list) else content or ""


def _part(block: Body) -> Body:
    if block.get("type") != "image":
        return block
    source = block["source"]
    kind = source.get("media_type", "image/jpeg")
    return image_part(source.get("url") or f"data:{kind};base64,{source['data']}")


def _blocks(content: Any) -> list[Body]:
    return [_image(p["image_url"]["url"]) if "image_url" in p else p for p in parts_of(content)]


def _image(url: str) -> Body:
    if not url.startswith("data:"):
        return {"type": "image", "source": {"type": "url", "url": url}}
    kind, _, data = url.removeprefix("data:").partition(";base64,")
    return {"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}}


def _message(turn: Body) -> Body:
    blocks = _blocks(turn.get("content"))
    if turn["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": turn["tool_call_id"], "content": blocks}
        return {"role": "user", "content": [result]}
    if reasoning := turn.get("reasoning_content"):
        blocks = [{"type": "thinking", "thinking": reasoning, "signature": ""}, *blocks]
    for call in turn.get("tool_calls") or ():
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    return {"role": turn["role"], "content": blocks or ""}
