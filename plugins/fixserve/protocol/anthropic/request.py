"""Turns a request to Anthropic's Messages into a chat completion."""

from collections.abc import Iterator
from typing import Any

from fixserve.errors import RequestError
from fixserve.protocol.anthropic import Anthropic
from fixserve.protocol.fields import field, listed
from fixserve.protocol.openai import named_tool, prefill_of, schema_format, text_part
from fixserve.protocol.paths import Body, as_text, without
from fixserve.protocol.translation import (
    PREFILL,
    TELL_STOP,
    LeftOut,
    chat_body,
    refuse_any_of,
    with_thinking,
)

_OWN_FIELDS = {
    *("system", "messages", "tools", "tool_choice", "stop_sequences", "thinking", "metadata"),
    *("output_config", "output_format", "context_management", "container", "mcp_servers"),
    *("service_tier", "cache_control", "inference_geo", "speed"),
    *("diagnostics", "user_profile_id", "workspace_id"),
}
_UNSUPPORTED = {
    "container": "no code runs here. Give the model a tool of your own.",
    "mcp_servers": "this server calls no other. List their tools in tools.",
}
_THINKS = {"enabled": True, "adaptive": True, "between_tools": False, "disabled": False}
_ROLES = ("user", "assistant", "system", "developer", "tool")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "required": "required", "none": "none"}
# The blocks that a chat has a place for, each with the types of its fields.
_BLOCKS: dict[str, dict[str, type]] = {
    "text": {"text": str},
    "thinking": {"thinking": str},
    "tool_use": {"id": str, "name": str, "input": dict},
    "tool_result": {"tool_use_id": str},
    "tool_reference": {},
    "image": {"source": dict},
}
# The API requires these, but the servers' own routes do without them.
_MAY_BE_MISSING = ("thinking", "id", "input", "tool_use_id")
_NO_DOCUMENT = "[A document was left out, because this model reads only text.]"


def as_chat(request: Body, left_out: LeftOut) -> dict[str, Any]:
    """Return the chat completion for a request. RequestError names what cannot be read."""
    refuse_any_of(request, _UNSUPPORTED)
    body = _plain(request, left_out)
    config = field(body, "output_config", dict, optional=True) or {}
    chat = chat_body(Anthropic(), body, _OWN_FIELDS)
    if stops := field(body, "stop_sequences", list, optional=True):
        chat["stop"] = stops
        chat[TELL_STOP] = True
    field(config, "effort", str, where="output_config", optional=True)
    chat |= _thinking(body)
    if only_reads(body):
        chat["max_tokens"] = 1
    if _has_a_prefill(chat):
        chat[PREFILL] = True
        # The reply goes on with the answer, so it is too late to think.
        chat["chat_template_kwargs"] = with_thinking(body, is_on=_has_thought(chat))
    if wanted := config.get("format") or body.get("output_format"):
        field(wanted, "schema", dict, where="output_config.format")
        chat["response_format"] = schema_format(wanted)
    if "tools" in chat and (choice := field(body, "tool_choice", dict, str, optional=True)):
        chat |= _tool_choice({"type": choice} if isinstance(choice, str) else choice)
    return chat


def only_reads(request: Body) -> bool:
    """Return whether a request wants no reply, and only has its prompt read into the cache."""
    return type(request.get("max_tokens")) is int and request["max_tokens"] == 0


def _thinking(request: Body) -> dict[str, Any]:
    thinking = field(request, "thinking", dict, optional=True) or {}
    kind = field(thinking, "type", str, where="thinking", optional=True)
    if kind is None:
        return {}
    if kind not in _THINKS:
        raise RequestError("thinking.type", "thinking.type must be enabled, adaptive or disabled.")
    fields: dict[str, Any] = {"chat_template_kwargs": with_thinking(request, is_on=_THINKS[kind])}
    budget = field(thinking, "budget_tokens", int, where="thinking", optional=True)
    if budget is not None and _THINKS[kind]:
        fields["thinking_budget_tokens"] = budget
    return fields


def _has_a_prefill(chat: Body) -> bool:
    return bool(prefill_of(chat)) and not chat["messages"][-1].get("tool_calls")


def _has_thought(chat: Body) -> bool:
    return bool(chat["messages"][-1].get("reasoning_content"))


def _tool_choice(choice: Body) -> dict[str, Any]:
    known = _TOOL_CHOICES.get(field(choice, "type", str, where="tool_choice"))
    fields: dict[str, Any] = {
        "tool_choice": known or named_tool(field(choice, "name", str, where="tool_choice"))
    }
    if choice.get("disable_parallel_tool_use"):
        fields["parallel_tool_calls"] = False
    return fields


def _plain(body: Body, left_out: LeftOut) -> Body:
    """Return the request with only such tools and blocks as a chat has a place for."""
    field(body, "messages", list)
    plain = dict(body)
    plain["messages"] = [
        part
        for where, message in listed(body, "messages")
        for part in _results_first(message, where, left_out)
    ]
    last = plain["messages"][-1:]
    if last and last[0]["role"] == "assistant" and not last[0]["content"]:  # an empty prefill
        plain["messages"].pop()
    if isinstance(field(body, "system", str, list, optional=True), list):
        plain["system"] = _blocks(body, "system", "", left_out)
    if tools := listed(body, "tools"):
        plain["tools"] = [tool for where, tool in tools if _is_local(tool, where, left_out)]
    return plain


def _is_local(tool: Body, where: str, left_out: LeftOut) -> bool:
    kind = field(tool, "type", str, where=where, optional=True)
    if kind not in (None, "custom") and "input_schema" not in tool:
        left_out("a tool that only Anthropic's own models know")
        return False
    field(tool, "name", str, where=where)
    field(tool, "input_schema", dict, where=where, optional=True)
    return True


def _results_first(message: Body, where: str, left_out: LeftOut) -> Iterator[Body]:
    """Yield a message, or two if it has tools' results and the text that follows them."""
    if field(message, "role", str, where=where) not in _ROLES:
        raise RequestError(f"{where}.role", f'{where}.role must be "user" or "assistant".')
    content = field(message, "content", str, list, where=where, optional=True)
    if not isinstance(content, list):
        yield {**message, "content": content or ""}
        return
    blocks = _blocks(message, "content", where, left_out)
    results = [block for block in blocks if block["type"] == "tool_result"]
    others = [block for block in blocks if block["type"] != "tool_result"]
    if results and others:
        yield {**message, "content": results}
        yield {**message, "content": others}
    else:
        yield {**message, "content": blocks}


def _blocks(node: Body, name: str, where: str, left_out: LeftOut) -> list[Body]:
    given = listed(node, name, where)
    return [plain for place, block in given for plain in _plain_block(block, place, left_out)]


def _plain_block(block: Body, where: str, left_out: LeftOut) -> Iterator[Body]:
    kind = field(block, "type", str, where=where)
    for name, expected in _BLOCKS.get(kind, {}).items():
        field(block, name, expected, where=where, optional=name in _MAY_BE_MISSING)
    if kind == "image":
        source_field = "url" if block["source"].get("url") else "data"
        field(block["source"], source_field, str, where=f"{where}.source")
    if kind == "tool_result" and not isinstance(block.get("content", ""), str):
        yield {**block, "content": _blocks(block, "content", where, left_out)}
    elif kind in _BLOCKS:
        yield block
    elif kind == "document":
        yield from _document(block, where, left_out)
    elif kind != "redacted_thinking":  # only Anthropic can read that
        yield text_part(as_text(without(block, "cache_control")))


def _document(block: Body, where: str, left_out: LeftOut) -> Iterator[Body]:
    source = field(block, "source", dict, where=where)
    for name in ("title", "context"):
        if block.get(name):
            yield text_part(as_text(block[name]))
    if isinstance(source.get("content"), list):
        yield from _blocks(source, "content", f"{where}.source", left_out)
    elif source.get("type") in ("text", "content"):
        yield text_part(as_text(source.get("data", source.get("content", ""))))
    else:
        left_out("a document that is not text")
        yield text_part(_NO_DOCUMENT)
