"""Lets a model write its arguments in any order, where the server's grammar has to stay on.

The grammar is made of looser schemas. The template gets the real ones as a variable of its own.
"""

import json
from collections.abc import Awaitable, Callable

from fixserve import Chunk, record
from fixserve.gateway.request import GatewayRequest
from fixserve.protocol.chat_writer import rewritten_ending
from fixserve.protocol.collecting import STREAMED_FROM, events_in, has_broken_off, joined_calls
from fixserve.protocol.events import Event, Finish, Output, Reasoning, Text, ToolCall
from fixserve.protocol.paths import Body, objects_in, without
from fixserve_patches.gateway.endings import Ending
from fixserve_patches.llama_server.adapter.template import with_tools_to_show
from fixserve_patches.shared.tool_calls.arguments import fit_the_outline
from fixserve_patches.shared.tool_calls.markup import Markup
from fixserve_patches.shared.tool_calls.options import ToolOptions, function_in

# Takes the first reply's reasoning, and gives a second reply that is written under the grammar.
AskAgain = Callable[[str], Awaitable[list[Event]]]
RETRIED = "a call, under the server's grammar"


def in_any_order(request: GatewayRequest, markup: Markup) -> GatewayRequest:
    """Return a chat with the same prompt, whose grammar asks for no argument."""
    functions = [function_in(tool) for tool in objects_in(request.body["tools"])]
    loose = [{**each, "parameters": _loose(each.get("parameters"), markup)} for each in functions]
    variables = with_tools_to_show(request.body, request.body["tools"])
    return request.with_fields(tools=list(map(_as_tool, loose)), chat_template_kwargs=variables)


def _as_tool(function: Body) -> Body:
    return {"type": "function", "function": function}


def _loose(parameters: object, markup: Markup) -> Body:
    """Return a schema with no order. Arguments in tags still need their names and types."""
    if markup.inner_call and isinstance(parameters, dict):
        return without(parameters, "required")
    return {"type": "object"}


def fits_its_tool(call: ToolCall, options: ToolOptions) -> bool:
    """Return whether a whole call has all that the server's grammar would have given it."""
    parameters = options.tools.get(call.name)
    return parameters is not None and fit_the_outline(json.loads(call.arguments), parameters)


class FittingCalls(Ending):
    """Holds short calls. If one does not fit its tool, it takes those that `ask_again` gets."""

    def __init__(self, fix_id: str, options: ToolOptions, ask_again: AskAgain) -> None:
        super().__init__()
        self._fix_id = fix_id
        self._options = options
        self._ask_again = ask_again
        self._has_called = False
        self._length = 0
        self._thought: list[str] = []

    @property
    def is_holding(self) -> bool:
        return self._has_called and self._length < STREAMED_FROM

    def note(self, event: Event) -> None:
        if isinstance(event, ToolCall):
            self._has_called = True
            self._length += len(event.arguments)
        elif isinstance(event, Reasoning):
            self._thought.append(event.text)

    async def settle(self) -> list[Chunk]:
        whole = (call for call in self.calls if not has_broken_off(call))
        if not self.finish_reason or all(fits_its_tool(call, self._options) for call in whole):
            return self.held
        record(self._fix_id, "retried", RETRIED)
        second = await self._ask_again("".join(self._thought))
        is_cut = Finish("length") in second
        calls = joined_calls(second, is_limited=is_cut)
        if not calls:
            return self.held
        pieces: list[Output] = [e for e in events_in(self.held) if isinstance(e, (Text, Reasoning))]
        return rewritten_ending(self.held, [*pieces, *calls], "length" if is_cut else "tool_calls")
