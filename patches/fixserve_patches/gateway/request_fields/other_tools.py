"""Serves a chat's other kinds of tools as plain functions, and gives their calls their own form.

Those are `custom` tools, which take free text, and the older `functions`.
"""

from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from fixserve import Chunk
from fixserve.protocol.chat_writer import rewritten_ending
from fixserve.protocol.collecting import call_as_text, events_in, has_broken_off
from fixserve.protocol.events import Event, Output, Reasoning, Text, ToolCall
from fixserve.protocol.fields import field
from fixserve.protocol.openai import named_tool, tool_call
from fixserve.protocol.paths import Body, as_text, at, objects_in, without
from fixserve.protocol.responses.tools import free_text_in, function_for_free_text
from fixserve_patches.gateway.endings import Ending, with_an_ending_for_each_choice


def are_used(chat: Body) -> bool:
    """Return whether a chat offers any such tool."""
    return _has_older_functions(chat) or bool(_custom_names(chat))


def _has_older_functions(chat: Body) -> bool:
    return bool(chat.get("functions")) and not chat.get("tools")


def _custom_names(chat: Body) -> list[object]:
    custom = (tool for tool in objects_in(chat.get("tools")) if tool.get("type") == "custom")
    return [at(tool, ("custom", "name")) for tool in custom]


def as_functions(chat: Body) -> Body:
    """Return a chat whose tools, and whose earlier calls, are all functions."""
    if _has_older_functions(chat):
        return _with_tools_for_functions(chat)
    if not _custom_names(chat):
        return chat
    plain = {**chat, "tools": [_as_function(tool) for tool in objects_in(chat["tools"])]}
    plain["messages"] = [_with_plain_calls(each) for each in objects_in(chat.get("messages"))]
    if at(chat, ("tool_choice", "type")) == "custom":
        plain["tool_choice"] = named_tool(at(chat, ("tool_choice", "custom", "name")))
    return plain


def _as_function(tool: Body) -> Body:
    if tool.get("type") != "custom":
        return tool
    custom = field(tool, "custom", dict, where="tools")
    name = field(custom, "name", str, where="tools.custom")
    grammar = at(custom, ("format", "grammar", "definition"))
    function = {"name": name, **function_for_free_text(custom.get("description"), grammar)}
    return {"type": "function", "function": function}


def _with_plain_calls(message: Body) -> Body:
    def plain(call: Body) -> Body:
        if call.get("type") != "custom":
            return call
        arguments = as_text({"input": at(call, ("custom", "input"))})
        return tool_call(call.get("id", ""), at(call, ("custom", "name")), arguments)

    calls = objects_in(message.get("tool_calls"))
    return {**message, "tool_calls": list(map(plain, calls))} if calls else message


def _with_tools_for_functions(chat: Body) -> Body:
    plain = without(chat, "functions", "function_call")
    functions = field(chat, "functions", list)
    plain["tools"] = [{"type": "function", "function": function} for function in functions]
    plain["parallel_tool_calls"] = False  # a reply has a place for only one
    if choice := field(chat, "function_call", str, dict, optional=True):
        is_named = isinstance(choice, dict)
        plain["tool_choice"] = named_tool(choice.get("name")) if is_named else choice
    plain["messages"] = []
    identifier = ""
    for index, message in enumerate(objects_in(chat.get("messages"))):
        if isinstance(call := message.get("function_call"), dict):
            identifier = f"call{index:05}"
            calls = [tool_call(identifier, call.get("name", ""), call.get("arguments", "{}"))]
            message = {**without(message, "function_call"), "tool_calls": calls}
        elif message.get("role") == "function":
            message = {**message, "role": "tool", "tool_call_id": identifier}
        plain["messages"].append(message)
    return plain


async def with_own_kinds_of_call(reply: AsyncIterator[Chunk], chat: Body) -> AsyncIterator[Chunk]:
    """Yield the reply to `as_functions(chat)`, with each call in the form of the client's tool."""
    edit = partial(_with_own_calls, chat)
    async for chunk in with_an_ending_for_each_choice(reply, _WholeCalls):
        yield chunk.edited(edit) if chunk.mentions(b'"tool_calls"') else chunk


class _WholeCalls(Ending):
    """Puts all calls into the last event. Free text is known only once its JSON is whole."""

    _has_called = False

    @property
    def is_holding(self) -> bool:
        return self._has_called

    def note(self, event: Event) -> None:
        if isinstance(event, ToolCall):
            self._has_called = True

    async def settle(self) -> list[Chunk]:
        if not self._has_called:
            return self.held
        pieces: list[Output] = [e for e in events_in(self.held) if isinstance(e, (Text, Reasoning))]
        pieces += (call_as_text(call) if has_broken_off(call) else call for call in self.calls)
        return rewritten_ending(self.held, pieces, self.finish_reason)


def _with_own_calls(chat: Body, reply: Body) -> Body:
    choices = [_with_own_calls_in(chat, choice) for choice in objects_in(reply.get("choices"))]
    return {**reply, "choices": choices} if choices else reply


def _with_own_calls_in(chat: Body, choice: dict[str, Any]) -> Body:
    name = "message" if "message" in choice else "delta"
    calls = objects_in(at(choice, (name, "tool_calls")))
    if not calls:
        return choice
    if _has_older_functions(chat):
        message = {**without(choice[name], "tool_calls"), "function_call": calls[0]["function"]}
        reason = str(choice["finish_reason"]).replace("tool_calls", "function_call")
        return {**choice, name: message, "finish_reason": reason}
    own = [_as_custom(call) if _is_custom(chat, call) else call for call in calls]
    return {**choice, name: {**choice[name], "tool_calls": own}}


def _is_custom(chat: Body, call: Body) -> bool:
    return call["function"]["name"] in _custom_names(chat)


def _as_custom(call: Body) -> Body:
    function = call["function"]
    custom = {"name": function["name"], "input": free_text_in(function["arguments"])}
    return {**without(call, "function"), "type": "custom", "custom": custom}
