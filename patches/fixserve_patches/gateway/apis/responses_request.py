"""Reads a request to OpenAI's responses."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from fixserve import RequestError
from fixserve.protocol.paths import Body, at, objects_in
from fixserve.protocol.responses import Responses, items_of
from fixserve_patches.gateway.apis.errors import field, listed
from fixserve_patches.gateway.apis.responses_tools import Tools, flat_name
from fixserve_patches.gateway.apis.translation import chat_body, named_tool, schema_format
from fixserve_patches.shared.history import media
from fixserve_patches.shared.history.content import as_text, text_in, without

_OWN_FIELDS = {"input", "instructions", "tools", "tool_choice", "parallel_tool_calls", "text"}
_OWN_FIELDS |= {"max_output_tokens", "max_tool_calls", "reasoning", "include", "store", "prompt"}
_OWN_FIELDS |= {"previous_response_id", "conversation", "background", "truncation", "metadata"}
_OWN_FIELDS |= {"context_management", "stream_options", "top_logprobs", "client_metadata"}
_NO_FILE = "[A file was left out, because this model reads only text.]"
_BOOKKEEPING = ("type", "id", "call_id", "status")
# Only OpenAI can read these, or they say nothing to a model.
_UNREADABLE = ("compaction", "compaction_trigger", "configuration_update", "mcp_list_tools")


class PlainRequest:
    """A request whose `body` has only such tools and items as every server reads."""

    def __init__(
        self, given: Body, left_out: Callable[[str], None], own_kinds: Collection[str] = ()
    ) -> None:
        self._left_out = left_out
        self._own_kinds = own_kinds
        self.tools = Tools(left_out, own_kinds)
        self.tools.add(given)
        self.body = dict(given)
        field(given, "instructions", str, optional=True)
        if isinstance(field(given, "input", str, list), list):
            items = listed(given, "input")
            self.body["input"] = [plain for at, item in items for plain in self._plain(item, at)]
        if self.tools.plain or given.get("tools"):
            self.body["tools"] = self.tools.plain
        if at(given, ("tool_choice", "type")) in ("function", "custom"):
            field(given["tool_choice"], "name", str, where="tool_choice")
            self.body["tool_choice"] = {"type": "function", "name": flat_name(given["tool_choice"])}

    def _plain(self, item: Body, where: str) -> Iterator[Body]:
        kind = field(item, "type", str, where=where, optional=True) or "message"
        if kind in ("additional_tools", "tool_search_output"):
            self.tools.add(item, where)
        if kind in self._own_kinds:
            yield item
        elif kind == "message":
            is_output = field(item, "role", str, where=where) == "assistant"
            content = self._content(item, "content", where, is_output=is_output)
            yield {**item, "type": kind, "content": content}
        elif kind == "reasoning":
            parts = objects_in(item.get("content")) or objects_in(item.get("summary"))
            if text := "\n\n".join(as_text(part.get("text") or "") for part in parts):
                thought = [{"type": "reasoning_text", "text": text}]
                yield {"summary": [], **item, "content": thought}
        elif kind in _UNREADABLE:
            self._left_out("an item that only OpenAI can read")
        elif kind.endswith(("_call", "_output")) and "call_id" in item:
            field(item, "call_id", str, where=where)
            yield self._result(item, where) if kind.endswith("_output") else _call(item, where)
        elif kind != "additional_tools":  # such as a search that a cloud has run
            text = as_text(without(item, "id", "status"))
            role = "assistant" if kind.endswith("_call") else "user"
            yield {"type": "message", "role": role, "content": text}

    def _result(self, item: Body, where: str) -> Body:
        if item["type"] in ("function_call_output", "custom_tool_call_output"):
            output = self._content(item, "output", where)
        else:
            output = as_text(item.get("output", without(item, *_BOOKKEEPING)))
        return {**item, "type": "function_call_output", "output": output}

    def _content(self, item: Body, name: str, where: str, *, is_output: bool = False) -> Any:
        if not isinstance(given := field(item, name, str, list, where=where, optional=True), list):
            return given or ""
        kind = "output_text" if is_output else "input_text"
        parts = list(listed(item, name, where))
        if item.get("role") == "user":
            for place, part in parts:
                _check_medium(part, place)
        return [self._part(part, place, kind) for place, part in parts]

    def _part(self, part: Body, where: str, text_kind: str) -> Body:
        kind = field(part, "type", str, where=where)
        if kind == "input_image" and isinstance(part.get("image_url"), str):
            return part
        if kind in ("input_file", "input_image"):
            self._left_out("a file")
            return {"type": text_kind, "text": _NO_FILE}
        if kind == "image_url" and isinstance(url := at(part, ("image_url", "url")), str):
            return {"type": "input_image", "image_url": url}
        text = text_in(part)
        return {**part, "type": text_kind, "text": as_text(part) if text is None else text}


def _check_medium(part: Body, where: str) -> None:
    """A note or its JSON would take the place of a user's image or sound that cannot be read."""
    part_type = field(part, "type", str, where=where)
    url = part.get("image_url")
    has_url = isinstance(url if part_type == "input_image" else at(url, ("url",)), str)
    if (kind := media.kind_of(part)) and not has_url:
        message = (
            f"{where} is {kind}, and this route takes only an input_image with an image_url. "
            "Send it as that, or use chat completions."
        )
        raise RequestError(where, message, code="unsupported_media")


def _call(item: Body, where: str) -> Body:
    kind = item["type"]
    if kind == "function_call":
        arguments = field(item, "arguments", str, dict, where=where, optional=True) or "{}"
    elif kind == "custom_tool_call":
        arguments = {"input": field(item, "input", str, where=where)}
    else:  # of a tool such as `shell`
        arguments, item = without(item, *_BOOKKEEPING), {"name": kind.removesuffix("_call"), **item}
    field(item, "name", str, where=where)
    call = {"type": "function_call", "name": flat_name(item), "arguments": as_text(arguments)}
    return without(item, "namespace", "input") | call


def as_chat(body: Body) -> dict[str, Any]:
    """Of a request that is plain."""
    effort = at(field(body, "reasoning", dict, optional=True), ("effort",))
    chat = chat_body(Responses(), {**body, "input": items_of(body)}, _OWN_FIELDS)
    if (limit := field(body, "max_output_tokens", int, optional=True)) is not None:
        chat["max_tokens"] = limit
    if effort == "none":
        options = field(body, "chat_template_kwargs", dict, optional=True) or {}
        chat["chat_template_kwargs"] = {"enable_thinking": False} | options
    if wanted := at(field(body, "text", dict, optional=True), ("format",)):
        kind = field(wanted, "type", str, where="text.format")
        formats = {"json_schema": schema_format(wanted), "json_object": {"type": kind}}
        chat |= {"response_format": formats[kind]} if kind in formats else {}
    if "tools" in chat:
        choice = field(body, "tool_choice", str, dict, optional=True)
        if isinstance(choice, dict):
            is_named = choice.get("type") == "function"
            choice = named_tool(choice["name"]) if is_named else choice.get("mode")
        chat |= {"tool_choice": choice} if choice else {}
        chat |= {"parallel_tool_calls": False} if body.get("parallel_tool_calls") is False else {}
    return chat
