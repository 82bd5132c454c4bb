"""Holds a reply to the tools that a `tool_choice` of type `allowed_tools` lists."""

from fixserve import Chunk, RequestError, record
from fixserve.protocol.chat_writer import rewritten_ending
from fixserve.protocol.collecting import events_in
from fixserve.protocol.events import Event, Output, Reasoning, Text, ToolCall
from fixserve.protocol.fields import field, listed
from fixserve.protocol.paths import Body, at, objects_in, without
from fixserve_patches.gateway.endings import Ending

_WHERE = "tool_choice.allowed_tools"


def are_set(chat: Body) -> bool:
    """Return whether a chat allows only some of its tools."""
    return bool(at(chat, ("tool_choice", "type")) == "allowed_tools")


def _name_of(tool: object) -> object:
    return at(tool, ("function", "name")) or at(tool, ("custom", "name"))


def offering_only_those(chat: Body) -> Body:
    """Return a chat with only the tools that it allows, and a plain `tool_choice`."""
    if not are_set(chat):
        return chat
    allowed = field(chat["tool_choice"], "allowed_tools", dict, where="tool_choice")
    mode = field(allowed, "mode", str, where=_WHERE, optional=True) or "auto"
    if mode not in ("auto", "required", "none"):
        raise RequestError("tool_choice", 'The mode of tool_choice must be "auto" or "required".')
    offered = objects_in(chat.get("tools"))
    names = [_name_of(tool) for _, tool in listed(allowed, "tools", _WHERE)]
    tools = [tool for tool in offered if _name_of(tool) in names]
    if any(name not in map(_name_of, offered) for name in names) or (
        mode == "required" and not tools
    ):
        raise RequestError("tool_choice", "tool_choice must allow tools that are among the tools.")
    if not tools:
        return without(chat, "tools", "tool_choice", "parallel_tool_calls")
    return {**chat, "tools": tools, "tool_choice": mode}


class OnlyAllowed(Ending):
    """Delivers a call to any other tool as text. A model may know one from its history."""

    def __init__(self, fix_id: str, chat: Body) -> None:
        super().__init__()
        self._fix_id = fix_id
        self._names = [_name_of(tool) for tool in chat.get("tools", ())]
        self._has_another_call = False

    @property
    def is_holding(self) -> bool:
        return self._has_another_call

    def note(self, event: Event) -> None:
        if isinstance(event, ToolCall) and event.name and event.name not in self._names:
            self._has_another_call = True

    async def settle(self) -> list[Chunk]:
        calls = self.calls
        allowed = [call for call in calls if call.name in self._names]
        if allowed == calls:
            return self.held
        record(self._fix_id, "repaired", "sent a call to a tool that is not allowed as text")
        pieces: list[Output] = [e for e in events_in(self.held) if isinstance(e, (Text, Reasoning))]
        pieces += (Text(f"{call.name}({call.arguments})") for call in calls if call not in allowed)
        reason = "tool_calls" if allowed or self.calls_sent else "stop"
        return rewritten_ending(
            self.held,
            [*self.rest_of_sent_call, *pieces, *allowed],
            "length" if self.is_limited else reason,
            self.calls_sent,
        )
