"""Says a tool_choice in the terms that the server enforces, and asks again where they fall short.

Its grammar lets a model talk in place of calling, and leaves the strings of some formats free. Its
grammar for JSON does neither, but is not how the model has learnt to call, so that comes second.
"""

import json
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from fixserve import Chunk, record
from fixserve.gateway.backend import Layer
from fixserve.gateway.bodies import off_loop
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol.chat_writer import rewritten_ending
from fixserve.protocol.collecting import (
    HELD_AT_MOST,
    call_as_text,
    events_in,
    has_broken_off,
    joined_text,
)
from fixserve.protocol.events import Event, Finish, Output, Reasoning, Text, ToolCall
from fixserve.protocol.openai import schema_format, tool_call
from fixserve.protocol.paths import Body, objects_in, without
from fixserve.protocol.sse import json_object
from fixserve.protocol.translation import TELL_STOP
from fixserve_patches.gateway.endings import Ending
from fixserve_patches.llama_server.adapter.choices import reply_with_endings
from fixserve_patches.llama_server.adapter.dialects import renders_a_chat
from fixserve_patches.shared.constraints.plan import check_choice
from fixserve_patches.shared.grammar.loosening import within_limits
from fixserve_patches.shared.grammar.validation import check_all
from fixserve_patches.shared.tool_calls.options import ToolOptions, function_in, tool_options_of
from fixserve_patches.shared.tool_calls.recovery import calls_in_text

_NOT_OF_THE_SECOND = (
    *("stream", "stream_options", "parallel_tool_calls", "grammar", "logprobs", "n", "n_cmpl"),
    *("top_logprobs", "stop", TELL_STOP),
)


class Constraints(Layer):
    """Holds a chat's reply to its `tool_choice` and to its strict tools."""

    def applies_to(self, request: GatewayRequest) -> bool:
        options = tool_options_of(request.body)
        return renders_a_chat(request.route) and bool(
            options.named or options.requires or options.strict
        )

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        options = tool_options_of(request.body)
        if options.named is not None:
            check_choice(self.fix_id, options)
            record(self.fix_id, "repaired", "rewrote a tool_choice")
            offered = objects_in(request.body["tools"])
            tools = [tool for tool in offered if function_in(tool).get("name") == options.named]
            request = request.with_fields(tools=tools, tool_choice="required")
        if request.is_chat and not request.bulk:
            second_try = _SecondTry(self.fix_id, request, options, call_next)
            reply = reply_with_endings(request, call_next, lambda: _CheckedCalls(second_try))
        else:
            reply = aiter(call_next(request))
        async for chunk in reply:
            yield chunk


class _SecondTry:
    """Asks the model for a call as plain JSON, under the grammar of its schema."""

    def __init__(
        self, fix_id: str, request: GatewayRequest, options: ToolOptions, call_next: CallNext
    ) -> None:
        self.options = options
        self._fix_id = fix_id
        self._request = request
        self._call_next = call_next

    async def fitting(self, call: ToolCall) -> ToolCall:
        """Return a call whose arguments fit a strict tool. One that broke off is not completed."""
        if call.name not in self.options.strict or has_broken_off(call):
            return call
        schema = self.options.tools[call.name]
        problem = (await check_all(schema, call.arguments)).problem
        if not problem:
            return call
        turns = _corrected(call, f"The arguments do not fit: {problem}. Give them again.")
        arguments = await self._ask(turns, schema)
        return call if arguments is None else replace(call, arguments=json.dumps(arguments))

    async def any_call(self) -> list[ToolCall]:
        """Return the call that the model should have made, if it can be got."""
        name = await self._chosen_tool()
        if name is None:
            return []
        turns = [{"role": "user", "content": f"Give the arguments for {name}, as JSON."}]
        arguments = await self._ask(turns, {"type": "object", **self.options.tools[name]})
        return [] if arguments is None else [ToolCall(None, name, json.dumps(arguments))]

    async def _chosen_tool(self) -> str | None:
        """Return the tool that the client or the model chooses, or None if neither does."""
        names = [self.options.named] if self.options.named else list(self.options.tools)
        if len(names) == 1:
            return names[0]
        schema = {
            "type": "object",
            "properties": {"name": {"enum": names}},
            "required": ["name"],
            "additionalProperties": False,
        }
        turns = [{"role": "user", "content": "Name the tool to call, as JSON."}]
        answer = await self._ask(turns, schema) or {}
        return answer["name"] if answer.get("name") in names else None

    async def _ask(self, turns: list[Any], schema: Any) -> Body | None:
        """Return the model's JSON after these turns. The prompt starts as before, and is cached."""
        record(self._fix_id, "retried", "a call, under the grammar of its schema")
        first = self._request.body
        chat = {
            **without(first, *_NOT_OF_THE_SECOND),
            "messages": [*first["messages"], *turns],
            "tool_choice": "none",
            "response_format": schema_format(
                {"schema": await off_loop(True, within_limits, schema)}
            ),
            "max_tokens": self._request.limit or -1,
            "chat_template_kwargs": {
                **(first.get("chat_template_kwargs") or {}),
                "enable_thinking": False,
            },
        }
        chunks = await self._call_next(self._request.as_another().with_body(chat)).collect()
        events = events_in(chunks)
        return json_object(joined_text(events).encode()) if Finish("stop") in events else None


class _CheckedCalls(Ending):
    """Holds the strict calls and the end of a reply, and mends one that is missing or unfit."""

    def __init__(self, second_try: _SecondTry) -> None:
        super().__init__()
        self._second_try = second_try
        self._texts: list[str] = []
        self._strict_length = 0
        self._has_a_strict_call = False

    @property
    def is_holding(self) -> bool:
        may_be_mended = self._has_a_strict_call and self._strict_length < HELD_AT_MOST
        return may_be_mended or bool(self.finish_reason)

    def note(self, event: Event) -> None:
        if isinstance(event, ToolCall):
            self._has_a_strict_call |= event.name in self._second_try.options.strict
            if self._has_a_strict_call:
                self._strict_length += len(event.arguments)
        elif isinstance(event, Text):
            self._texts.append(event.text)

    async def settle(self) -> list[Chunk]:
        if not self.finish_reason:
            return self.held
        given = self.calls
        calls = [await self._second_try.fitting(call) for call in given]
        if not (given or self.calls_sent) and self._has_talked_instead():
            calls = await self._second_try.any_call()
        if calls == given:
            return self.held
        pieces: list[Output] = [e for e in events_in(self.held) if isinstance(e, (Text, Reasoning))]
        pieces += (call_as_text(call) if has_broken_off(call) else call for call in calls)
        reason = "length" if self.is_limited and given else "tool_calls"
        pieces = [*self.rest_of_sent_call, *pieces]
        return rewritten_ending(self.held, pieces, reason, self.calls_sent)

    def _has_talked_instead(self) -> bool:
        """Return whether a call is required, and the text holds none that will be delivered."""
        options = self._second_try.options
        text = "".join(self._texts)
        if not (options.requires and text.strip()):
            return False
        calls = calls_in_text(text, options, is_limited=self.is_limited)
        return not calls or any(options.named not in (None, call.name) for call in calls)


def _corrected(call: ToolCall, why: str) -> list[Body]:
    """Return the turns in which the model has made this call, and is told what is wrong."""
    called = [tool_call("call00001", call.name, call.arguments)]
    return [
        {"role": "assistant", "content": "", "tool_calls": called},
        {"role": "tool", "tool_call_id": "call00001", "name": call.name, "content": why},
    ]
