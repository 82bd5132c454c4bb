"""The layer of `deferred-tools`."""

import json
from collections.abc import AsyncIterator
from itertools import groupby
from typing import Any

from fixserve import Chunk, record
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.bodies import whole_body, with_whole_body
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol.openai import text_part
from fixserve.protocol.paths import Body, at, objects_in, without
from fixserve.protocol.translation import SHOWN_IN_THE_HISTORY
from fixserve_patches.gateway.messages_api import MessagesApi

# Anthropic's own servers run a tool of such a type. It is left out here, and so loads nothing.
_HOSTED_SEARCH = "tool_search_tool"


class DeferredTools(Layer):
    """Shows a deferred tool of Messages where the history refers to it, and nowhere before."""

    place = Place.EDGE

    def applies_to(self, request: GatewayRequest) -> bool:
        return request.route in MessagesApi.added_routes

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        body = await whole_body(request)
        if _defers_tools(body):
            record(self.fix_id, "repaired", "kept deferred tools out of the list", once=True)
            request = await with_whole_body(request, _with_tools_in_the_history(body))
        async for chunk in call_next(request):
            yield chunk


def _is_deferred(tool: Body) -> bool:
    return tool.get("defer_loading") is True and isinstance(tool.get("name"), str)


def _defers_tools(body: Body) -> bool:
    """Return whether a request has deferred tools, and others with which they can be loaded."""
    tools = objects_in(body.get("tools"))
    is_well_formed = tools == body.get("tools") and isinstance(body.get("messages"), list)
    if not is_well_formed or at(body, ("tool_choice", "name")):
        return False
    if any(str(tool.get("type")).startswith(_HOSTED_SEARCH) for tool in tools):
        return False
    return 0 < sum(map(_is_deferred, tools)) < len(tools)


def _with_tools_in_the_history(body: Body) -> Body:
    loader = _Loader({tool["name"]: tool for tool in body["tools"] if _is_deferred(tool)})
    messages = [loader.with_definitions(message) for message in body["messages"]]
    tools = [tool for tool in body["tools"] if not _is_deferred(tool)]
    tools += (without(loader.deferred[name], "defer_loading") for name in loader.loaded)
    return {**body, "messages": messages, "tools": tools, SHOWN_IN_THE_HISTORY: [*loader.loaded]}


class _Loader:
    """Writes out the references to the `deferred` tools, and notes which it has `loaded`."""

    def __init__(self, deferred: dict[str, Body]) -> None:
        self.deferred = deferred
        self.loaded: dict[str, None] = {}

    def with_definitions(self, holder: Any) -> Any:
        """Return a message, or a tool's result, with the tools in place of their references."""
        given = at(holder, ("content",))
        if not isinstance(given, list):
            return holder
        blocks = []
        for are_references, run in groupby(given, self._is_a_reference):
            if are_references:
                blocks.append(text_part(self._definitions([each["tool_name"] for each in run])))
            else:
                blocks += map(self.with_definitions, run)
        return {**holder, "content": blocks}

    def _is_a_reference(self, block: object) -> bool:
        name = at(block, ("tool_name",))
        is_known = isinstance(name, str) and name in self.deferred
        return is_known and at(block, ("type",)) == "tool_reference"

    def _definitions(self, names: list[str]) -> str:
        """Return the tools in the form that LFM3, which is trained on deferred tools, knows."""
        self.loaded |= dict.fromkeys(names)
        functions = (
            {
                "name": name,
                "description": self.deferred[name].get("description") or "",
                "parameters": self.deferred[name].get("input_schema") or {},
            }
            for name in names
        )
        lines = (json.dumps(function, ensure_ascii=False) for function in functions)
        return "\n".join(["<additional_tools>", *lines, "</additional_tools>"])
