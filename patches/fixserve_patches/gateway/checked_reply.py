"""Holds back a short call, and the end of a long one or of a reply, until it has been checked."""

from collections import defaultdict
from collections.abc import Awaitable, Callable

from fixserve import ApiError, Chunk, record
from fixserve.protocol.collecting import STREAMED_FROM, GrowingCall, joined_calls, joined_text
from fixserve.protocol.events import Event, Finish, Text, ToolCall
from fixserve_patches.gateway.endings import Ending
from fixserve_patches.shared.grammar.validation import Verdict

# Each says what is wrong with a text: the reply's own under None, and a tool's under its name.
Checks = dict[str | None, Callable[[str], Awaitable[Verdict]]]


class CheckedEnding(Ending):
    """Fails a request with 422 if one of its choices breaks its schema."""

    def __init__(self, checks: Checks, fix_id: str) -> None:
        super().__init__()
        self._checks = checks
        self._fix_id = fix_id
        self._events_by_choice: dict[int, list[Event]] = defaultdict(list)
        self._calls: dict[tuple[int, int | None], GrowingCall] = {}

    @property
    def is_holding(self) -> bool:
        to_check = (call for call in self._calls.values() if call.name in self._checks)
        is_short_or_whole = (call.length < STREAMED_FROM or call.is_closed for call in to_check)
        return bool(self.finish_reason) or any(is_short_or_whole)

    def note(self, event: Event) -> None:
        if isinstance(event, ToolCall):
            call = self._calls.setdefault((event.choice, event.index), GrowingCall(event))
            call.add(event)
        if isinstance(event, (Text, ToolCall, Finish)):
            self._events_by_choice[event.choice].append(event)

    async def settle(self) -> list[Chunk]:
        for choice, events in sorted(self._events_by_choice.items()):
            # With a limit assumed, a last call that has no arguments yet is not judged.
            calls = joined_calls(events, is_limited=True)
            for call in calls:
                await self._check(call.name, call.arguments)
            text = joined_text(events)
            # Half a number is JSON too.
            is_cut_number = Finish("length", choice) in events and text[-1:].isdigit()
            if not (calls or is_cut_number):
                await self._check(None, text)
        return self.held

    async def _check(self, tool: str | None, text: str) -> None:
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
