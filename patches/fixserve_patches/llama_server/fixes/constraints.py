"""Says a tool_choice in the terms that the server enforces, and asks again where they fall short.

Its grammar lets a model talk in place of calling, and leaves the strings of some formats free. Its
grammar for JSON does neither, but is not how the model has learnt to call, so that comes second.
"""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fixserve import Chunk, record
from fixserve.gateway.backend import Call, Head, Layer, Relay, Sink
from fixserve.protocol.anthropic import Anthropic
from fixserve.protocol.events import Finish, Reasoning, Text, ToolCall
from fixserve.protocol.openai import tool_call
from fixserve.protocol.paths import Body
from fixserve.protocol.sse import json_object
from fixserve_patches.features.apis.responses_finishing import is_cut_untold
from fixserve_patches.features.apis.translation import as_chat_call, schema_format
from fixserve_patches.features.constraints.plan import check_choice
from fixserve_patches.features.grammar.validation import UncheckedError, misfit
from fixserve_patches.features.history.content import without
from fixserve_patches.features.tool_calls.recovery import joined_calls
from fixserve_patches.features.tool_calls.rewriting import OPENINGS, rewritten
from fixserve_patches.features.tool_calls.wishes import Wishes, function_in, wishes_of

_OF_THE_FIRST = ("stream", "stream_options", "parallel_tool_calls", "grammar", "stop", "logprobs")


class Constraints(Layer):
    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        wishes = wishes_of(call.body)
        if (body := self._in_its_terms(call, wishes)) != call.body:
            record(self.fix_id, "repaired", "rewrote a tool_choice")
            call = call.with_body(body)
        is_bound = (wishes.requires or wishes.strict) and body.get("n") in (None, 1)
        if not (is_bound and call.dialect.is_chat and not call.bulk):
            return await onward(call, sink)
        await onward(call, first := _FirstReply(sink, call))
        calls = given = joined_calls(event for chunk in first.held for event in chunk.content)
        if first.reason not in ("", "length"):  # a call that broke off is not completed
            calls = [await self._fitting(call, wishes, each, onward) for each in given]
        if wishes.requires and first.has_text and first.reason and not calls:
            calls = await self._any_call(call, wishes, onward)
        return await first.finish(None if calls == given else calls)

    def _in_its_terms(self, call: Call, wishes: Wishes) -> Body:
        dialect = self.backend.dialect(call.route.removesuffix("/count_tokens"))
        if wishes.named is None:
            is_ignored = wishes.forbids and isinstance(dialect, Anthropic)
            return without(call.body, "tools", "tool_choice") if is_ignored else call.body
        check_choice(self.fix_id, wishes)
        tools = [t for t in call.body["tools"] if function_in(t).get("name") == wishes.named]
        choice = {} if isinstance(dialect, Anthropic) else {"tool_choice": "required"}
        return {**call.body, "tools": tools, **choice}

    async def _fitting(self, call: Call, wishes: Wishes, made: ToolCall, onward: Relay) -> ToolCall:
        if made.name in wishes.strict:
            with suppress(UncheckedError):
                if problem := await misfit(schema := wishes.tools[made.name], None, made.arguments):
                    turns = _corrected(
                        made, f"The arguments do not fit: {problem}. Give them again."
                    )
                    fitting = await self._ask(call, turns, schema, onward)
                    return replace(made, arguments=json.dumps(fitting)) if fitting else made
        return made

    async def _any_call(self, call: Call, wishes: Wishes, onward: Relay) -> list[ToolCall]:
        names = [wishes.named] if wishes.named else [*wishes.tools]
        choice = {"properties": {"name": {"enum": names}}, "required": ["name"]}
        closed = {"type": "object", "additionalProperties": False}
        asking = [{"role": "user", "content": "Name the tool to call, as JSON."}]
        chosen = await self._ask(call, asking, choice | closed, onward) if names[1:] else {}
        if (name := (chosen or {}).get("name", names[0])) not in names:
            return []
        asking = [{"role": "user", "content": f"Give the arguments for {name}, as JSON."}]
        arguments = await self._ask(call, asking, {"type": "object", **wishes.tools[name]}, onward)
        return [] if arguments is None else [ToolCall(None, name, json.dumps(arguments))]

    async def _ask(self, call: Call, turns: list[Any], schema: Any, onward: Relay) -> Body | None:
        """The prompt starts as before, so the cache has it."""
        record(self.fix_id, "retried", "a call, under the grammar of its schema")
        chat = without(call.dialect.as_chat(call.body), *_OF_THE_FIRST)
        chat |= {name: call.body[name] for name in call.body.keys() & {"model", "temperature"}}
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
        await onward(again, second := _Kept())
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


class _Kept(Sink):
    def __init__(self) -> None:
        self.data = b""

    async def whole(self, head: Head, data: bytes) -> None:
        self.data = data


class _FirstReply(Sink):
    """Its calls and its end are held. It has no `reason` if it has failed."""

    def __init__(self, onward: Sink, call: Call) -> None:
        super().__init__(onward)
        self._call = call
        self._head: Head | None = None
        self._passed: list[Chunk] = []
        self._is_ending = self.has_text = False
        self.held: list[Chunk] = []
        self.reason = ""

    async def whole(self, head: Head, data: bytes) -> None:
        self._head = head
        self._hold(data)

    async def event(self, data: bytes) -> None:
        chunk = self._hold(data)
        if not (self._is_ending or chunk.json.get("type") in OPENINGS):
            held, self.held = self.held, []
            self._passed += held
            for event in held:
                await self.onward.event(event)

    def _hold(self, data: bytes) -> Chunk:
        self.held.append(chunk := self._call.chunk(data))
        for event in chunk.content:
            self._is_ending |= isinstance(event, (ToolCall, Finish))
            if isinstance(event, Finish) and event.reason:
                is_cut = is_cut_untold(chunk.json.get("response", chunk.json), self._call.body)
                self.reason = "length" if is_cut else event.reason
            self.has_text |= isinstance(event, Text) and bool(event.text.strip())
        return chunk

    async def finish(self, calls: list[ToolCall] | None) -> None:
        """With these calls in place of its own, if any are given."""
        events: Any = self.held
        if calls is not None:
            said = [
                e for chunk in self.held for e in chunk.content if isinstance(e, (Text, Reasoning))
            ]
            events = rewritten(self._passed, self.held, [*said, *calls], "tool_calls")
        for event in events:
            await (self.onward.whole(self._head, event) if self._head else self.onward.event(event))
