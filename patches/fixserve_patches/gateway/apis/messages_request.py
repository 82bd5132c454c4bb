"""Reads a request to Anthropic's messages."""

from collections.abc import Callable, Iterator
from typing import Any

from fixserve import RequestError
from fixserve.protocol.anthropic import Anthropic
from fixserve.protocol.openai import text_part
from fixserve.protocol.paths import Body, at
from fixserve_patches.gateway.apis import TELL_STOP
from fixserve_patches.gateway.apis.errors import field, listed
from fixserve_patches.gateway.apis.translation import chat_body, named_tool, schema_format
from fixserve_patches.shared.history.content import as_text, without

_OWN_FIELDS = {"system", "messages", "tools", "tool_choice", "stop_sequences", "thinking"}
_OWN_FIELDS |= {"metadata", "output_config", "output_format", "context_management", "container"}
_OWN_FIELDS |= {"mcp_servers", "service_tier", "cache_control", "inference_geo", "speed"}
_ROLES = ("user", "assistant", "system", "developer")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# The fields that blocks which every server reads must have.
_NEEDED: dict[str, dict[str, type]] = {
    "text": {"text": str},
    "thinking": {"thinking": str},
    "tool_use": {"id": str, "name": str, "input": dict},
    "tool_result": {"tool_use_id": str},
    "image": {"source": dict},
}
_NO_DOCUMENT = "[A document was left out, because this model reads only text.]"

LeftOut = Callable[[str], None]


def plain(body: Body, left_out: LeftOut) -> Body:
    """The request with only such tools and blocks as every server reads."""
    field(body, "messages", list)
    given = listed(body, "messages")
    messages = [part for where, message in given for part in _split(message, where, left_out)]
    changes: dict[str, Any] = {"messages": messages}
    if isinstance(field(body, "system", str, list, optional=True), list):
        changes["system"] = _blocks(body, "system", "", left_out)
    if tools := listed(body, "tools"):
        changes["tools"] = [tool for where, tool in tools if _is_local(tool, where, left_out)]
    return {**body, **changes}


def _is_local(tool: Body, where: str, left_out: LeftOut) -> bool:
    kind = field(tool, "type", str, where=where, optional=True)
    if kind not in (None, "custom") and "input_schema" not in tool:
        left_out("a tool that only Anthropic's own models know")
        return False
    field(tool, "name", str, where=where)
    field(tool, "input_schema", dict, where=where, optional=True)
    return True


def _split(message: Body, where: str, left_out: LeftOut) -> Iterator[Body]:
    """Results come before the text that follows them, where servers would put them after it."""
    if field(message, "role", str, where=where) not in _ROLES:
        raise RequestError(f"{where}.role", f'{where}.role must be "user" or "assistant".')
    if not isinstance(field(message, "content", str, list, where=where, optional=True), list):
        yield {**message, "content": message.get("content") or ""}
        return
    blocks = _blocks(message, "content", where, left_out)
    results = [block for block in blocks if block["type"] == "tool_result"]
    others = [block for block in blocks if block["type"] != "tool_result"]
    for part in (results, others) if results and others else (blocks,):
        yield {**message, "content": part}


def _blocks(node: Body, name: str, where: str, left_out: LeftOut) -> list[Body]:
    given = listed(node, name, where)
    return [plain for place, block in given for plain in _plain_block(block, place, left_out)]


def _plain_block(block: Body, where: str, left_out: LeftOut) -> Iterator[Body]:
    kind = field(block, "type", str, where=where)
    for name, expected in _NEEDED.get(kind, {}).items():
        field(block, name, expected, where=where)
    if kind == "image" and "url" not in block["source"]:
        field(block["source"], "data", str, where=f"{where}.source")
    if kind == "tool_result" and not isinstance(block.get("content", ""), str):
        yield {**block, "content": _blocks(block, "content", where, left_out)}
    elif kind in _NEEDED or kind == "tool_reference":
        yield block
    elif kind == "document":
        yield from _document(block, where, left_out)
    elif kind != "redacted_thinking":  # only Anthropic can read that
        yield text_part(as_text(without(block, "cache_control")))


def _document(block: Body, where: str, left_out: LeftOut) -> Iterator[Body]:
    source = field(block, "source", dict, where=where)
    yield from (text_part(as_text(block[name])) for name in ("title", "context") if block.get(name))
    if isinstance(source.get("content"), list):
        yield from _blocks(source, "content", f"{where}.source", left_out)
    elif source.get("type") in ("text", "content"):
        yield text_part(as_text(source.get("data", source.get("content", ""))))
    else:
        left_out("a document that is not text")
        yield text_part(_NO_DOCUMENT)


def as_chat(body: Body) -> dict[str, Any]:
    """Of a request that is `plain`."""
    config = field(body, "output_config", dict, optional=True) or {}
    chat = chat_body(Anthropic(), body, _OWN_FIELDS)
    if stops := field(body, "stop_sequences", list, optional=True):
        chat |= {"stop": stops, TELL_STOP: True}
    if kind := at(field(body, "thinking", dict, optional=True), ("type",)):
        thinks = {"enable_thinking": kind != "disabled"}
        options = field(body, "chat_template_kwargs", dict, optional=True) or {}
        chat["chat_template_kwargs"] = thinks | options
    if wanted := config.get("format") or body.get("output_format"):
        field(wanted, "schema", dict, where="output_config.format")
        chat["response_format"] = schema_format(wanted)
    if "tools" in chat and (choice := field(body, "tool_choice", dict, optional=True)):
        known = _CHOICES.get(field(choice, "type", str, where="tool_choice"))
        chat["tool_choice"] = known or named_tool(field(choice, "name", str, where="tool_choice"))
        chat |= {"parallel_tool_calls": False} if choice.get("disable_parallel_tool_use") else {}
    return chat
