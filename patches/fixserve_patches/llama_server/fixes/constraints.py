"""Says a tool_choice in the terms that the server enforces, and asks again where they fall short.

Its grammar lets a model talk in place of calling, and leaves the strings of some formats free. Its
grammar for JSON does neither, but is not how the model has learnt to call, so that comes second.
"""

import json
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from fixserve import Chunk, record
from fixserve.gateway.backend import Call, Head, Layer, Relay, Sink, off_loop
from fixserve.protocol.anthropic import Anthropic
from fixserve.protocol.events import Finish, Reasoning, Text, ToolCall
from fixserve.protocol.openai import tool_call
from fixserve.protocol.paths import Body
from fixserve.protocol.sse import json_object
from fixserve_patches.gateway.apis.responses_finishing import is_cut_untold
from fixserve_patches.gateway.apis.translation import as_chat_call, schema_format
from fixserve_patches.gateway.choices.splitting import HoldingSink, KeptReply
from fixserve_patches.llama_server.adapter.choices import relay_each_choice
from fixserve_patches.shared.constraints.plan import check_choice
from fixserve_patches.shared.grammar.loosening import within_limits
from fixserve_patches.shared.grammar.validation import check_all
from fixserve_patches.shared.history.content import is_cut, without
from fixserve_patches.shared.tool_calls.options import ToolOptions, function_in, tool_options_of
from fixserve_patches.shared.tool_calls.recovery import as_text, calls_in_text, joined_calls
from fixserve_patches.shared.tool_calls.rewriting import OPENINGS, Said, rewritten

_OF_THE_FIRST = ("stream", "stream_options", "parallel_tool_calls", "grammar", "stop", "logprobs")
_COUNTS_OF_CHOICES = ("n", "n_cmpl")
# The second request must run on the same weights, and be as private as the first.
_ALSO_OF_THE_SECOND = (
    "model",
    "temperature",
    "lora",
    "cache_prompt",
    "store",
    "prompt_cache_retention",
)


class Constraints(Layer):
    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        tool_options = tool_options_of(call.body)
        if (body := self._in_its_terms(call, tool_options)) != call.body:
            record(self.fix_id, "repaired", "rewrote a tool_choice")
            call = call.with_body(body)
        is_bound = tool_options.requires or tool_options.strict
        if not (is_bound and call.dialect.is_chat and not call.bulk):
            await onward(call, sink)
            return

        async def mend(first: _FirstReply) -> list[ToolCall]:
            if first.calls:
                return [
                    await self._fitting(call, tool_options, each, onward) for each in first.calls
                ]
            if (
                tool_options.requires
                and first.text.strip()
                and not _has_called_in_text(first, tool_options)
            ):
                return await self._any_call(call, tool_options, onward)
            return []

        await relay_each_choice(call, sink, onward, lambda outer: _FirstReply(outer, call, mend))

    def _in_its_terms(self, call: Call, tool_options: ToolOptions) -> Body:
        dialect = self.backend.dialect(call.route.removesuffix("/count_tokens"))
        if tool_options.named is None:
            is_ignored = tool_options.forbids and isinstance(dialect, Anthropic)
            return without(call.body, "tools", "tool_choice") if is_ignored else call.body
        check_choice(self.fix_id, tool_options)
        tools = [t for t in call.body["tools"] if function_in(t).get("name") == tool_options.named]
        choice = {} if isinstance(dialect, Anthropic) else {"tool_choice": "required"}
        return {**call.body, "tools": tools, **choice}

    async def _fitting(
        self, call: Call, tool_options: ToolOptions, made: ToolCall, onward: Relay
    ) -> ToolCall:
        # A call that broke off is not completed.
        if made.name in tool_options.strict and not is_cut(made.arguments):
            schema = tool_options.tools[made.name]
            if problem := (await check_all(schema, made.arguments)).problem:
                turns = _corrected(made, f"The arguments do not fit: {problem}. Give them again.")
                fitting = await self._ask(call, turns, schema, onward)
                if fitting is not None:
                    return replace(made, arguments=json.dumps(fitting))
        return made

    async def _chosen_tool(
        self, call: Call, tool_options: ToolOptions, onward: Relay
    ) -> str | None:
        """Return the tool that the client or the model chooses, or None if neither does."""
        names = [tool_options.named] if tool_options.named else [*tool_options.tools]
        if len(names) == 1:
            return names[0]
        schema = {
            "type": "object",
            "properties": {"name": {"enum": names}},
            "required": ["name"],
            "additionalProperties": False,
        }
        asking = [{"role": "user", "content": "Name the tool to call, as JSON."}]
        answer = await self._ask(call, asking, schema, onward) or {}
        return answer["name"] if answer.get("name") in names else None

    async def _any_call(
        self, call: Call, tool_options: ToolOptions, onward: Relay
    ) -> list[ToolCall]:
        name = await self._chosen_tool(call, tool_options, onward)
        if name is None:
            return []
        asking = [{"role": "user", "content": f"Give the arguments for {name}, as JSON."}]
        arguments = await self._ask(
            call, asking, {"type": "object", **tool_options.tools[name]}, onward
        )
        return [] if arguments is None else [ToolCall(None, name, json.dumps(arguments))]

    async def _ask(self, call: Call, turns: list[Any], schema: Any, onward: Relay) -> Body | None:
        """The prompt starts as before, so the cache has it."""
        record(self.fix_id, "retried", "a call, under the grammar of its schema")
        schema = await off_loop(True, within_limits, schema)
        chat = dict(call.dialect.as_chat(call.body))
        for given in (call.body, call.body.get("extra_params") or {}):
            chat |= {name: given[name] for name in _ALSO_OF_THE_SECOND if name in given}
        chat = without(chat, *_OF_THE_FIRST, *_COUNTS_OF_CHOICES)
        chat |= {"messages": [*chat["messages"], *turns], "tool_choice": "none"}
        chat |= {
            "response_format": schema_format({"schema": schema}),
            "max_tokens": call.request.limit or -1,
        }
        chat["chat_template_kwargs"] = {
            **chat.get("chat_template_kwargs", {}),
            "enable_thinking": False,
        }
        again = await as_chat_call(replace(call, errand=replace(call.state, notes={})), chat)
        await onward(again, second := KeptReply())
        said = again.chunk(second.data).content
        is_whole = Finish("stop") in said
        return (
            json_object("".join(e.text for e in said if type(e) is Text).encode())
            if is_whole
            else None
        )


def _corrected(made: ToolCall, why: str) -> list[Body]:
    called = [tool_call("call00001", made.name, made.arguments)]
    return [
        {"role": "assistant", "content": "", "tool_calls": called},
        {"role": "tool", "tool_call_id": "call00001", "name": made.name, "content": why},
    ]


def _has_called_in_text(first: "_FirstReply", tool_options: ToolOptions) -> bool:
    """Return whether the text holds a call that `tool-calls` will deliver, and that will do."""
    calls = calls_in_text(first.text, tool_options, is_limited=first.is_limited)
    return bool(calls) and all(tool_options.named in (None, each.name) for each in calls)


class _FirstReply(HoldingSink):
    """Holds the calls and the end of a reply, and sends the calls that `mend` gives for them."""

    def __init__(
        self,
        onward: Sink,
        call: Call,
        mend: Callable[["_FirstReply"], Awaitable[list[ToolCall]]],
    ) -> None:
        super().__init__(onward)
        self._call = call
        self._mend = mend
        self._head: Head | None = None
        self._passed: list[Chunk] = []
        self._held: list[Chunk] = []
        self._texts: list[str] = []
        self._is_ending = False
        # A reply that has failed never gets a reason.
        self._reason = ""

    @property
    def is_limited(self) -> bool:
        return self._reason == "length"

    @property
    def text(self) -> str:
        return "".join(self._texts)

    @property
    def calls(self) -> list[ToolCall]:
        events = (event for chunk in self._held for event in chunk.content)
        return joined_calls(events, self.is_limited)

    async def whole(self, head: Head, data: bytes) -> None:
        self._head = head
        self._hold(data)

    async def event(self, data: bytes) -> None:
        chunk = self._hold(data)
        if not (self._is_ending or chunk.json.get("type") in OPENINGS):
            held, self._held = self._held, []
            self._passed += held
            for event in held:
                await self.onward.event(event)

    def _hold(self, data: bytes) -> Chunk:
        self._held.append(chunk := self._call.chunk(data))
        for event in chunk.content:
            self._is_ending |= isinstance(event, (ToolCall, Finish))
            if isinstance(event, Finish) and event.reason:
                response = chunk.json.get("response", chunk.json)
                is_untold = is_cut_untold(response, self._call.body)
                self._reason = "length" if is_untold else event.reason
            elif isinstance(event, Text):
                self._texts.append(event.text)
        return chunk

    async def finish(self) -> None:
        given = self.calls
        calls = await self._mend(self) if self._reason else given
        events: Any = self._held
        if calls != given:
            held = (event for chunk in self._held for event in chunk.content)
            pieces: list[Said] = [event for event in held if isinstance(event, (Text, Reasoning))]
            pieces += (as_text(call) if is_cut(call.arguments) else call for call in calls)
            reason = "length" if self.is_limited and given else "tool_calls"
            events = rewritten(self._passed, self._held, pieces, reason)
        for event in events:
            await (self.onward.whole(self._head, event) if self._head else self.onward.event(event))
