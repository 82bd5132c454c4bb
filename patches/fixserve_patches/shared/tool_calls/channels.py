"""Reads a reply in gpt-oss's channels: messages, each with a header that says what it is."""

import re
from collections.abc import Iterator

from fixserve.protocol.events import Reasoning, Text
from fixserve_patches.shared.stop_strings import possible_start
from fixserve_patches.shared.tool_calls.arguments import retyped
from fixserve_patches.shared.tool_calls.cursor import NoCallError
from fixserve_patches.shared.tool_calls.objects import parsed
from fixserve_patches.shared.tool_calls.reader import Piece, as_event
from fixserve_patches.shared.tool_calls.syntax import ParsedCall, Schemas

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
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")
_QUOTE_OR_ESCAPE = re.compile(r'"|\\.?', re.S)


class ChannelReader:
    """Splits a reply into reasoning, text and calls. With no `tools`, a call stays text."""

    def __init__(self, tools: Schemas) -> None:
        self._tools = tools
        self._held = ""
        self._start_message()

    def _start_message(self) -> None:
        self._header: str | None = None
        self._arguments: list[str] = []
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
        if not _RECIPIENT.search(header):
            yield Reasoning(text) if "analysis" in header else Text(text)
            return
        self._arguments.append(text)
        start = 1 if self._is_escaped else 0
        marks = _QUOTE_OR_ESCAPE.findall(text, start)
        if marks.count('"') % 2 == 1:
            self._is_quoted = not self._is_quoted
        self._is_escaped = marks[-1:] == ["\\"]

    def _end(self, *, is_cut: bool) -> Iterator[Piece]:
        """End the current message, and yield its call if it is one."""
        recipient = _RECIPIENT.search(self._header or "")
        text = "".join(self._arguments)
        self._start_message()
        if recipient is None:
            return
        name = recipient[1]
        needs_no_arguments = name in self._tools and not self._tools[name].get("required")
        is_empty_call = needs_no_arguments and not is_cut and not text.strip()
        try:
            arguments = {} if is_empty_call else parsed(text)
        except NoCallError:
            arguments = None
        if self._tools and isinstance(arguments, dict):
            yield as_event(ParsedCall(name, retyped(arguments, self._tools.get(name))))
        else:
            yield Text(f"{name}({text}")
