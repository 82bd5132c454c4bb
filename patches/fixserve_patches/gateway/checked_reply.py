"""Holds back the calls and the end of a reply until they have been checked against schemas."""

from collections import defaultdict
from collections.abc import Awaitable, Callable

from fixserve import ApiError, record
from fixserve.gateway.backend import Call, Head, Sink, off_loop
from fixserve.protocol.events import Event, Finish, Text, ToolCall
from fixserve_patches.shared.grammar.validation import Verdict

# Each says what is wrong with a text: the reply's own under None, and a tool's under its name.
Checks = dict[str | None, Callable[[str], Awaitable[Verdict]]]


def _is_final(part: Event) -> bool:
    return isinstance(part, ToolCall) or (isinstance(part, Finish) and bool(part.reason))


class CheckedReply(Sink):
    def __init__(self, onward: Sink, call: Call, checks: Checks, fix_id: str) -> None:
        super().__init__(onward)
        self._call = call
        self._checks = checks
        self._fix_id = fix_id
        self._parts: list[Event] = []
        self._ending: list[bytes] = []

    async def whole(self, head: Head, data: bytes) -> None:
        if head.status == 200:
            chunk = self._call.chunk(data)
            self._parts = await off_loop(chunk.is_large, lambda: chunk.content)
            await self._check()
        await self.onward.whole(head, data)

    async def event(self, data: bytes) -> None:
        parts = self._call.chunk(data).content
        self._parts += parts
        if data.startswith(b":"):  # a sign of life
            await self.onward.event(data)
        elif self._ending or any(map(_is_final, parts)):
            self._ending.append(data)
        else:
            await self.onward.event(data)

    async def finish(self) -> None:
        if self._ending:
            await self._check()
        for event in self._ending:
            await self.onward.event(event)

    async def _check(self) -> None:
        texts: dict[int, str] = defaultdict(str)
        calls: dict[tuple[int, int], tuple[str, str]] = {}
        for part in self._parts:
            if isinstance(part, Text):
                texts[part.choice] += part.text
            elif isinstance(part, ToolCall) and part.index is not None:
                name, arguments = calls.get((part.choice, part.index), ("", ""))
                calls[part.choice, part.index] = (name + part.name, arguments + part.arguments)
        cut = {p.choice for p in self._parts if isinstance(p, Finish) and p.reason == "length"}
        for choice in sorted(texts.keys() | {choice for choice, _ in calls}):
            made = [call for (of, _), call in calls.items() if of == choice]
            if made:
                for tool, arguments in made:
                    await self._check_one(tool, arguments)
            elif not (choice in cut and texts[choice][-1:].isdigit()):  # half a number is JSON too
                await self._check_one(None, texts[choice])

    async def _check_one(self, tool: str | None, text: str) -> None:
        if tool not in self._checks or not text:
            return
        verdict = await self._checks[tool](text)
        if verdict.skipped:
            keywords = ", ".join(verdict.skipped)
            record(self._fix_id, "warned", f"a schema has keywords that mean nothing: {keywords}")
        if verdict.problem:
            record(self._fix_id, "refused", "a reply that breaks its schema")
            message = (
                f"The reply does not match its schema: {verdict.problem}. The server could "
                "not enforce all of it. Send the request again, or simplify the schema."
            )
            param = "response_format" if tool is None else "tools"
            raise ApiError(message, status=422, param=param, code="schema_violation")
