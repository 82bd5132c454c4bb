"""Turns a request to OpenAI's Responses into a chat completion."""

from collections.abc import Collection, Iterator
from typing import Any

from fixserve.errors import RequestError
from fixserve.protocol.fields import field, listed
from fixserve.protocol.openai import named_tool, schema_format
from fixserve.protocol.paths import Body, as_text, at, objects_in, without
from fixserve.protocol.responses import Responses
from fixserve.protocol.responses.tools import Tools, flat_name
from fixserve.protocol.translation import (
    UNSUPPORTED,
    LeftOut,
    chat_body,
    refuse_any_of,
    with_thinking,
)

_OWN_FIELDS = {
    *("input", "instructions", "tools", "tool_choice", "parallel_tool_calls", "text", "prompt"),
    *("max_output_tokens", "max_tool_calls", "reasoning", "include", "store", "metadata"),
    *("previous_response_id", "conversation", "background", "truncation", "stream_options"),
    *("context_management", "top_logprobs", "client_metadata"),
    *("access_programs", "background_options", "storage_routing", "moderation", "image"),
}
_USE_A_CHAT = "use chat completions for logprobs."
_UNSUPPORTED = {
    "conversation": "none are stored here. Send previous_response_id, or the whole history.",
    "prompt": "none are stored here. Send its text as instructions.",
    "background": "a response is made while its request waits. Use stream.",
    "context_management": "this server does not compact. Send a shorter history.",
    "moderation": "none runs here. Leave it out.",
    "top_logprobs": _USE_A_CHAT,
}
_LOGPROBS = "message.output_text.logprobs"
_NO_FILE = "[A file was left out, because this model reads only text.]"
_BOOKKEEPING = ("type", "id", "call_id", "status")
# Only OpenAI can read these, or they say nothing to a model.
_UNREADABLE = ("compaction", "compaction_trigger", "configuration_update", "mcp_list_tools")
# These parts are text, each in the field that is named. Clients also send those of other APIs.
_TEXT_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "tool_reference": "tool_name",
}
_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image"), "an image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video"), "a video"),
}


class PlainRequest:
    """A request whose `body` has only such tools and items as a chat has a place for.

    Tools and items of the server's `own_kinds` stay too. RequestError names what cannot be read.
    """

    def __init__(self, given: Body, left_out: LeftOut, own_kinds: Collection[str] = ()) -> None:
        self._left_out = left_out
        self._own_kinds = own_kinds
        self.tools = Tools(left_out, own_kinds)
        self.tools.add(given)
        self.body = dict(given)
        field(given, "instructions", str, optional=True)
        if isinstance(field(given, "input", str, list), list):
            items = listed(given, "input")
            self.body["input"] = [new for where, old in items for new in self._plain(old, where)]
        if self.tools.plain or given.get("tools"):
            self.body["tools"] = self.tools.plain
        if at(given, ("tool_choice", "type")) in ("function", "custom"):
            field(given["tool_choice"], "name", str, where="tool_choice")
            self.body["tool_choice"] = {"type": "function", "name": flat_name(given["tool_choice"])}

    def as_chat(self) -> dict[str, Any]:
        """Return the chat completion for this request."""
        body = self.body
        _refuse_unsupported(body)
        reasoning = field(body, "reasoning", dict, optional=True) or {}
        effort = field(reasoning, "effort", str, where="reasoning", optional=True)
        chat = chat_body(Responses(), body, _OWN_FIELDS)
        if reasoning.get("context") == "current_turn":
            chat["messages"] = _without_earlier_reasoning(chat["messages"])
        if verbosity := at(body, ("text", "verbosity")):
            chat["verbosity"] = verbosity
        if (limit := field(body, "max_output_tokens", int, optional=True)) is not None:
            chat["max_tokens"] = limit
        if only_reads(body):
            chat["max_tokens"] = 1
        if effort == "none":
            chat["chat_template_kwargs"] = with_thinking(body, is_on=False)
        if wanted := at(field(body, "text", dict, optional=True), ("format",)):
            kind = field(wanted, "type", str, where="text.format")
            if kind == "json_schema":
                chat["response_format"] = schema_format(wanted)
            elif kind == "json_object":
                chat["response_format"] = wanted
        if "tools" in chat:
            if choice := _tool_choice(field(body, "tool_choice", str, dict, optional=True)):
                chat["tool_choice"] = choice
            if isinstance(body.get("parallel_tool_calls"), bool):
                chat["parallel_tool_calls"] = body["parallel_tool_calls"]
        return chat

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
        given = field(item, name, str, list, where=where, optional=True)
        if not isinstance(given, list):
            return given or ""
        parts = listed(item, name, where)
        if item.get("role") == "user":
            for place, part in parts:
                _check_medium(part, place)
        text_kind = "output_text" if is_output else "input_text"
        return [self._part(part, place, text_kind) for place, part in parts]

    def _part(self, part: Body, where: str, text_kind: str) -> Body:
        kind = field(part, "type", str, where=where)
        if kind == "input_image" and isinstance(part.get("image_url"), str):
            return part
        if kind in ("input_file", "input_image"):
            self._left_out("a file")
            return {"type": text_kind, "text": _NO_FILE}
        url = at(part, ("image_url", "url"))
        if kind == "image_url" and isinstance(url, str):
            return {"type": "input_image", "image_url": url}
        text = part.get(_TEXT_FIELDS.get(kind, ""))
        return {**part, "type": text_kind, "text": text if isinstance(text, str) else as_text(part)}


def only_reads(request: Body) -> bool:
    """Return whether a request wants no output, and only has its prompt read into the cache."""
    return at(request, ("prompt_cache_options", "prewarm")) is True


def _refuse_unsupported(body: Body) -> None:
    refuse_any_of(body, _UNSUPPORTED)
    if _LOGPROBS in (field(body, "include", list, optional=True) or ()):
        refuse_any_of(body, {"include": f"it has {_LOGPROBS}. Leave that out, or {_USE_A_CHAT}"})
    if at(body, ("image", "context_compression")) == "enabled":
        refuse_any_of(body, {"image": "no image is compressed here. Leave it out."})
    if at(body, ("reasoning", "mode")) not in (None, "standard"):
        message = "reasoning.mode is not supported: a local model has one. Set reasoning.effort."
        raise RequestError("reasoning.mode", message, code=UNSUPPORTED)


def _without_earlier_reasoning(messages: list[Body]) -> list[Body]:
    """Return a history that has reasoning only after the user's last message."""
    users = (index for index, message in enumerate(messages) if message["role"] == "user")
    start = max(users, default=0)
    return [*(without(each, "reasoning_content") for each in messages[:start]), *messages[start:]]


def _tool_choice(choice: Body | str | None) -> object:
    if not isinstance(choice, dict):
        return choice
    kind = choice.get("type")
    if kind == "function":
        return named_tool(choice["name"])
    if kind == "allowed_tools":
        named = (tool for _, tool in listed(choice, "tools", "tool_choice") if at(tool, ("name",)))
        tools = [named_tool(flat_name(tool)) for tool in named]
        return {"type": kind, kind: {"mode": choice.get("mode"), "tools": tools}}
    if choice.get("mode") or kind in ("auto", "none", "required"):
        return choice.get("mode") or kind
    message = "tool_choice names a tool that only OpenAI can run. Name a function."
    raise RequestError("tool_choice", message, code=UNSUPPORTED)


def _check_medium(part: Body, where: str) -> None:
    """Refuse a user's image or sound that cannot be read. A note would take its place unseen."""
    kind = field(part, "type", str, where=where)
    url = part.get("image_url") if kind == "input_image" else at(part, ("image_url", "url"))
    if kind in _MEDIA and not isinstance(url, str):
        message = (
            f"{where} is {_MEDIA[kind]}, and this route takes only an input_image with an "
            "image_url. Send it as that, or use chat completions."
        )
        raise RequestError(where, message, code="unsupported_media")


def _call(item: Body, where: str) -> Body:
    kind = item["type"]
    if kind == "function_call":
        arguments = field(item, "arguments", str, dict, where=where, optional=True) or "{}"
    elif kind == "custom_tool_call":
        arguments = {"input": field(item, "input", str, where=where)}
    else:  # a built-in tool, such as `shell`
        arguments = without(item, *_BOOKKEEPING)
        item = {"name": kind.removesuffix("_call"), **item}
    field(item, "name", str, where=where)
    call = {"type": "function_call", "name": flat_name(item), "arguments": as_text(arguments)}
    return without(item, "namespace", "input") | call
