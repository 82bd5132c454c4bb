"""Splits a reply into reasoning, text and calls, as its pieces come."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from fixserve.protocol.events import Reasoning, Text, ToolCall
from fixserve_patches.features.tool_calls.syntax import Call, Schemas, Syntax

Piece = Text | Reasoning | ToolCall


class Reader(Protocol):
    def feed(self, text: str) -> Iterable[Piece]: ...
    def finish(self) -> Iterable[Piece]: ...


def as_event(call: Call) -> ToolCall:
    return ToolCall(None, call.name, json.dumps(call.arguments, ensure_ascii=False))


def possible_start(text: str, *marks: str) -> int:
    """The place from which the end of the text may be the start of a mark."""
    longest = max(map(len, marks), default=0)
    places = range(max(len(text) - longest + 1, 0), len(text))
    return next((n for n in places if any(m.startswith(text[n:]) for m in marks)), len(text))


class MarkupReader:
    """Reasoning comes first. From the opening of a call, the text is read once it is whole.

    Space between the parts is the template's, which writes it again.
    """

    def __init__(
        self,
        thinking: tuple[str, str] | None,
        is_open: bool,
        syntax: Syntax | None,
        schemas: Schemas,
    ) -> None:
        self._opens, self._closes = thinking or ("", "")
        self._syntax = syntax
        self._schemas = schemas
        self._step = self._in_reasoning if is_open else self._at_start
        self._held = ""
        self._calls: list[str] | None = None
        self._follows_markup = is_open

    def feed(self, text: str) -> Iterator[Piece]:
        if self._calls is not None:
            self._calls.append(text)
            return
        self._held += text
        if self._follows_markup:
            self._held = self._held.lstrip()
            self._follows_markup = not self._held
        yield from self._step()

    def finish(self) -> Iterator[Piece]:
        if self._calls is not None:
            yield from self._read_calls("".join(self._calls))
        elif self._held:
            yield Reasoning(self._held) if self._step == self._in_reasoning else Text(self._held)
        self._held, self._calls = "", None

    def _go_on(self, step: Callable[[], Iterator[Piece]], rest: str) -> Iterator[Piece]:
        self._step, self._held, self._follows_markup = step, "", True
        return self.feed(rest)

    def _at_start(self) -> Iterator[Piece]:
        start = self._held.lstrip()
        if self._opens and start.startswith(self._opens):
            yield from self._go_on(self._in_reasoning, start.removeprefix(self._opens))
        elif not self._opens.startswith(start):
            self._step = self._at_answer
            yield from self._step()

    def _in_reasoning(self) -> Iterator[Piece]:
        thought, closed, rest = self._held.partition(self._closes)
        end = len(thought[: None if closed else possible_start(thought, self._closes)].rstrip())
        self._held = thought[end:]
        if end:
            yield Reasoning(thought[:end])
        if closed:
            yield from self._go_on(self._at_answer, rest)

    def _at_answer(self) -> Iterator[Piece]:
        if self._syntax and not self._syntax.opening and self._held.lstrip().startswith(("{", "[")):
            self._calls, self._held = [self._held], ""
        elif self._held.strip():
            self._step = self._in_text
            yield from self._step()

    def _in_text(self) -> Iterator[Piece]:
        held, opening = self._held, self._syntax.opening if self._syntax else ""
        end = len(held)
        if opening:
            start = held.find(opening)
            end = len(held[: start if start >= 0 else possible_start(held, opening)].rstrip())
            self._calls = [held[end:]] if start >= 0 else None
        self._held = held[end:] if self._calls is None else ""
        if end:
            yield Text(held[:end])

    def _read_calls(self, text: str) -> Iterator[Piece]:
        assert self._syntax is not None
        opening, said, has_called = self._syntax.opening, 0, False
        start = text.find(opening)
        while start >= 0:
            try:
                calls, end = self._syntax.read(text, start, self._schemas)
            except (ValueError, RecursionError):
                calls, end = [], start + len(opening)
            # Without a mark, only a tool's name tells a call from an answer in JSON.
            if calls and (opening or all(call.name in self._schemas for call in calls)):
                if between := text[said:start].rstrip():
                    yield Text(between)
                yield from map(as_event, calls)
                said, has_called = end, True
            start = text.find(opening, end) if opening else -1
        if text[said:].strip() or not has_called:
            yield Text(text[said:])
