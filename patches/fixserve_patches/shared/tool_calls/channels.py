"""Reads a reply in gpt-oss's channels: messages, each with a header that says what it is."""

import re
from collections.abc import Iterator
from contextlib import suppress

from fixserve.protocol.events import Reasoning, Text
from fixserve_patches.shared.stop_strings import possible_start
from fixserve_patches.shared.tool_calls.arguments import retyped
from fixserve_patches.shared.tool_calls.cursor import (
    Cursor,
    NoCallError,
    ParsedCall,
    UnfinishedError,
)
from fixserve_patches.shared.tool_calls.objects import ObjectReader, parsed
from fixserve_patches.shared.tool_calls.options import Schemas
from fixserve_patches.shared.tool_calls.reader import Piece
from fixserve_patches.shared.tool_calls.streaming import CallStream, ReadingBudget

_BODY = "<|message|>"
END = "<|end|>"
NEXT_MESSAGE = "<|start|>assistant"
# These are the headers of the reasoning and of the answer.
ANALYSIS = f"<|channel|>analysis{_BODY}"
FINAL = f"<|channel|>final{_BODY}"
THOUGHT_TAGS = (ANALYSIS, END)
_ENDS = (END, "<|call|>", "<|return|>")
# A template that has all of these uses channels.
SIGNS = ("<|channel|>", _BODY)
TAGS = (*SIGNS, *_ENDS, "<|start|>", "<|constrain|>")
_HEADER_STARTS = ("<|channel|>", "<|start|>", "to=")
_MAX_HEADER_LENGTH = 512
_END = re.compile("|".join(map(re.escape, _ENDS)))
# A model may address an ordinary message to itself or to the user.
_RECIPIENT = re.compile(r"to=(?!(?:assistant|user)(?![^\s<]))(?:functions\.)?([^\s<]+)")
_QUOTE_OR_ESCAPE = re.compile(r'"|\\.?', re.S)


class ChannelReader:
    """Splits a reply into reasoning, text and calls. With no `tools`, a call stays text.

    If it `streams`, a long call comes in pieces.
    """

    def __init__(self, tools: Schemas, *, streams: bool = False) -> None:
        self._tools = tools
        self._streams = streams
        self._held = ""
        self._start_message()

    def _start_message(self) -> None:
        self._header: str | None = None
        self._arguments: list[str] = []
        self._length = 0
        self._budget = ReadingBudget()
        self._calls = CallStream(self._tools)
        # Whether the arguments so far end inside a JSON string, and with a backslash.
        self._is_quoted = False
        self._is_escaped = False

    def feed(self, text: str) -> Iterator[Piece]:
        text = self._held + text
        place = self._after_header(text, 0)
        while place < len(text) and self._header is not None:
            end_tag = _END.search(text, place)
            if end_tag is None:
                end = max(possible_start(text, *_ENDS), place)
                yield from self._body(text[place:end])
                place = end
                break
            yield from self._body(text[place : end_tag.start()])
            if self._is_quoted:  # the tag is a part of an argument
                yield from self._body(end_tag[0])
            else:
                yield from self._end(is_cut=False)
            place = self._after_header(text, end_tag.end())
        self._held = text[place:]

    def finish(self, *, is_cut: bool) -> Iterator[Piece]:
        held = self._held
        self._held = ""
        if self._header is not None:
            yield from self._body(held)
            yield from self._end(is_cut=is_cut)
        elif held.strip() and not held.lstrip().startswith("<|"):
            yield Text(held)

    def _after_header(self, text: str, place: int) -> int:
        """Read a message's header if one is due and complete, and return the place after it."""
        if self._header is not None:
            return place
        window = text[place : place + _MAX_HEADER_LENGTH]
        is_header = any(mark.startswith(window.lstrip()[: len(mark)]) for mark in _HEADER_STARTS)
        if is_header and _BODY in window:
            self._header = window.partition(_BODY)[0]
            return place + len(self._header + _BODY)
        if not is_header or len(window) == _MAX_HEADER_LENGTH:
            self._header = ""  # the model has gone straight to its answer
        return place

    def _body(self, text: str) -> Iterator[Piece]:
        if not text:
            return
        header = self._header or ""
        recipient = _RECIPIENT.search(header)
        if recipient is None:
            channel = header.rpartition(SIGNS[0])[2]
            yield Reasoning(text) if "analysis" in channel else Text(text)
            return
        self._arguments.append(text)
        self._length += len(text)
        if self._streams and self._budget.allows(self._length):
            pieces = self._progress(recipient[1])
            self._budget.note_reading(self._length)
            yield from pieces
        start = 1 if self._is_escaped else 0
        marks = _QUOTE_OR_ESCAPE.findall(text, start)
        if marks.count('"') % 2 == 1:
            self._is_quoted = not self._is_quoted
        self._is_escaped = marks[-1:] == ["\\"]

    def _progress(self, name: str) -> list[Piece]:
        """Return what is new and certain in the arguments of the call that is being written."""
        text = "".join(self._arguments)
        reader = ObjectReader(Cursor(text, 0, len(text), is_whole=False))
        with suppress(NoCallError, UnfinishedError):
            reader.read()
        if not isinstance(reader.value, dict):
            return []
        return list(self._calls.progress([ParsedCall(name, reader.value)]))

    def _end(self, *, is_cut: bool) -> Iterator[Piece]:
        """End the current message, and yield its call if it is one."""
        recipient = _RECIPIENT.search(self._header or "")
        text = "".join(self._arguments)
        if recipient is not None:
            yield from self._call(recipient[1], text, is_cut=is_cut)
        self._start_message()

    def _call(self, name: str, text: str, *, is_cut: bool) -> Iterator[Piece]:
        needs_no_arguments = name in self._tools and not self._tools[name].get("required")
        is_empty_call = needs_no_arguments and not is_cut and not text.strip()
        try:
            arguments = {} if is_empty_call else parsed(text)
        except NoCallError:
            arguments = None
        if self._tools and isinstance(arguments, dict):
            yield from self._calls.whole(
                ParsedCall(name, retyped(arguments, self._tools.get(name)))
            )
        elif self._calls.has_begun and is_cut:
            yield from self._progress(name)
        else:
            yield Text(f"{name}({text}")
