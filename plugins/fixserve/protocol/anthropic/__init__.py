"""Anthropic's Messages. `request` turns one into a chat completion, and `writer` answers it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from fixserve.errors import ApiError, ContextFullError
from fixserve.protocol.anthropic.signatures import thinking_in
from fixserve.protocol.dialect import Dialect
from fixserve.protocol.events import Event, Finish, Reasoning, Text, ToolCall
from fixserve.protocol.openai import chat_request, image_part, text_part, tool_call
from fixserve.protocol.paths import Body, Path, objects_in

_COUNTS = {
    "input_tokens": "computed",
    "cache_read_input_tokens": "cached",
    "output_tokens": "generated",
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_FINISH_REASONS = {"max_tokens": "length", "tool_use": "tool_calls"}
_FAILED = "The tool reported an error.\n"
_compact = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


class Anthropic(Dialect):
    """The dialect of /v1/messages."""

    is_chat = True
    names_events = True
    limit_names: ClassVar[Sequence[str]] = ("max_tokens",)
    counts: ClassVar[Mapping[Path, str]] = {
        (*outer, "usage", name): kind
        for outer in ((), ("message",))
        for name, kind in _COUNTS.items()
    }

    def as_chat(self, body: Body) -> Body:
        messages = [turn for message in body["messages"] for turn in _turns(message)]
        if body.get("system") is not None:
            messages.insert(0, {"role": "system", "content": _parts(body["system"])})
        functions = [_function(tool) for tool in body.get("tools") or ()]
        return chat_request(body, messages, functions, body.get("output_config"))

    def content(self, reply: Body) -> Iterator[Event]:
        delta = reply.get("delta") or {}
        opened = reply.get("content_block") or {}
        for index, block in enumerate(objects_in(reply.get("content")) or [delta]):
            if block.get("thinking"):
                yield Reasoning(block["thinking"])
            if block.get("text"):
                yield Text(block["text"])
            if block.get("type") == "tool_use":
                yield ToolCall(index, block["name"], json.dumps(block["input"]))
        if opened.get("name") or delta.get("partial_json"):
            yield ToolCall(
                reply.get("index"), opened.get("name", ""), delta.get("partial_json", "")
            )
        if reason := delta.get("stop_reason") or reply.get("stop_reason"):
            yield Finish(_FINISH_REASONS.get(reason, "stop"))
        elif reply.get("type") == "content_block_stop":
            yield Finish()

    def error_body(self, error: ApiError) -> dict[str, Any]:
        usual = "api_error" if error.status >= 500 else "invalid_request_error"
        found = error.body()["error"] | {"type": _ERROR_TYPES.get(error.status, usual)}
        if isinstance(error, ContextFullError):
            sizes = f"{error.prompt_tokens} tokens > {error.context_size} maximum"
            found["message"] = f"prompt is too long: {sizes}"
        return {"type": "error", "error": found}


def _function(tool: Body) -> Body:
    function = {
        "name": tool.get("name", ""),
        "description": tool.get("description", ""),
        "parameters": tool.get("input_schema", {}),
    }
    if tool.get("defer_loading") is True:
        function["defer_loading"] = True
    return function


def _turns(message: Body) -> Iterator[Body]:
    """Yield the messages of a chat completion for one message. Each tool's result is its own."""
    blocks = message.get("content")
    if not isinstance(blocks, list):
        yield message
        return
    parts = []
    calls = []
    results = []
    reasoning = ""
    for block in blocks:
        if block["type"] in ("text", "image"):
            parts.append(_part(block))
        elif block["type"] == "thinking":
            reasoning += block.get("thinking") or thinking_in(block.get("signature"))
        elif block["type"] == "tool_use":
            arguments = _compact(block.get("input") or {})
            calls.append(tool_call(block.get("id") or "", block["name"], arguments))
        elif block["type"] == "tool_result":
            results.append(block)
    if parts or reasoning or calls:
        turn = {"role": message["role"], "content": parts or ""}
        if reasoning:
            turn["reasoning_content"] = reasoning
        if calls:
            turn["tool_calls"] = calls
        yield turn
    for result in results:
        call_id = result.get("tool_use_id") or ""
        yield {"role": "tool", "tool_call_id": call_id, "content": _result(result)}


def _result(block: Body) -> str | list[Body]:
    """Return the content of a tool's result. A chat has no field to say that it is an error."""
    content = _parts(block.get("content"))
    if block.get("is_error") is not True:
        return content
    return _FAILED + content if isinstance(content, str) else [text_part(_FAILED), *content]


def _parts(content: Any) -> str | list[Body]:
    return [_part(block) for block in content] if isinstance(content, list) else content or ""


def _part(block: Body) -> Body:
    if block.get("type") != "image":
        return block
    source = block["source"]
    kind = source.get("media_type", "image/jpeg")
    return image_part(source.get("url") or f"data:{kind};base64,{source['data']}")
