"""Reads a reply in gpt-oss's channels: messages, each with a header that says what it is."""

import re
from collections.abc import Iterator

from fixserve.protocol.events import Reasoning, Text
from fixserve_patches.shared.stop_strings import possible_start
from fixserve_patches.shared.tool_calls.arguments import retyped
from fixserve_patches.shared.tool_calls.cursor import NoCallError
from fixserve_patches.shared.tool_calls.objects import parsed
from fixserve_patches.shared.tool_calls.reader import Piece, as_event
from fixserve_patches.shared.tool_calls.syntax import Call, Schemas

_BODY = "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
SIGNS = ("<|channel|>", _BODY)
TAGS = (*SIGNS, *_ENDS, "<|start|>", "<|constrain|>")
_HEADER_STARTS = ("<|channel|>", "<|start|>", "to=")
_LONGEST_HEADER = 512
_END = re.compile("|".join(map(re.escape, _ENDS)))
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")
_QUOTE_OR_ESCAPE = re.compile(r'"|\\.?', re.S)


class ChannelReader:
    """With no `tools`, what is meant for one stays text."""

    def __init__(self, tools: Schemas) -> None:
        self._tools = tools
        self._held = ""
        self._header: str | None = None
        self._arguments: list[str] = []
        self._is_quoted = self._is_escaped = False

    def feed(self, text: str) -> Iterator[Piece]:
        text, place = self._held + text, 0
        while (place := self._after_header(text, place)) < len(text) and self._header is not None:
            if not (found := _END.search(text, place)):
                end = max(possible_start(text, *_ENDS), place)
                yield from self._body(text[place:end])
                place = end
                break
            yield from self._body(text[place : found.start()])
            yield from self._body(found[0]) if self._is_quoted else self._end(is_cut=False)
            place = found.end()
        self._held = text[place:]

    def finish(self, *, is_cut: bool) -> Iterator[Piece]:
        held, self._held = self._held, ""
        if self._header is not None:
            yield from self._body(held)
            yield from self._end(is_cut=is_cut)
        elif held.strip() and not held.lstrip().startswith("<|"):
            yield Text(held)

    def _after_header(self, text: str, place: int) -> int:
        if self._header is not None:
            return place
        window = text[place : place + _LONGEST_HEADER]
        is_header = any(mark.startswith(window.lstrip()[: len(mark)]) for mark in _HEADER_STARTS)
        if is_header and _BODY in window:
            self._header = window.partition(_BODY)[0]
            return place + len(self._header + _BODY)
        if not is_header or len(window) == _LONGEST_HEADER:
            self._header = ""  # the model has gone straight to its answer
        return place

    def _body(self, text: str) -> Iterator[Piece]:
        if not text:
            return
        if not _RECIPIENT.search(header := self._header or ""):
            yield Reasoning(text) if "analysis" in header else Text(text)
            return
        self._arguments.append(text)
        signs = _QUOTE_OR_ESCAPE.findall(text, self._is_escaped)
        self._is_quoted ^= signs.count('"') % 2 == 1
        self._is_escaped = signs[-1:] == ["\\"]

    def _end(self, *, is_cut: bool) -> Iterator[Piece]:
        header, text = self._header or "", "".join(self._arguments)
        self._header, self._arguments, self._is_quoted, self._is_escaped = None, [], False, False
        if not (recipient := _RECIPIENT.search(header)):
            return
        name = recipient[1]
        try:
            needs_none = not (is_cut or self._tools.get(name, {"required": 1}).get("required"))
            arguments = {} if needs_none and not text.strip() else parsed(text)
        except NoCallError:
            arguments = None
        if self._tools and isinstance(arguments, dict):
            yield as_event(Call(name, retyped(arguments, self._tools.get(name))))
        else:
            yield Text(f"{name}({text}")
