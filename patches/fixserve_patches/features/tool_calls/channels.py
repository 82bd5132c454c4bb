"""Reads a reply in gpt-oss's channels: messages, each with a header that says what it is."""

import json
import re
from collections.abc import Iterator

from fixserve.protocol.events import Reasoning, Text
from fixserve_patches.features.history.content import is_cut
from fixserve_patches.features.tool_calls.reader import Piece, as_event, possible_start
from fixserve_patches.features.tool_calls.syntax import Call

_BODY = "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
SIGNS = ("<|channel|>", _BODY)
TAGS = (*SIGNS, *_ENDS, "<|start|>", "<|constrain|>")
_HEADER_STARTS = ("<|channel|>", "<|start|>", "to=")
_END = re.compile("|".join(map(re.escape, _ENDS)))
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


class ChannelReader:
    def __init__(self) -> None:
        self._held = ""
        self._header: str | None = None
        self._arguments: list[str] = []

    def feed(self, text: str) -> Iterator[Piece]:
        self._held += text
        while self._header is not None or self._read_header():
            found = _END.search(self._held)
            end = found.start() if found else possible_start(self._held, *_ENDS)
            yield from self._body(self._held[:end])
            self._held = self._held[found.end() if found else end :]
            if not found:
                return
            yield from self._end()

    def finish(self) -> Iterator[Piece]:
        held, self._held = self._held, ""
        if self._header is not None:
            yield from self._body(held)
            yield from self._end()
        elif held.strip():
            yield Text(held)

    def _read_header(self) -> bool:
        start = self._held.lstrip()
        if not any(mark.startswith(start[: len(mark)]) for mark in _HEADER_STARTS):
            self._header = ""  # the model has gone straight to its answer
        elif _BODY in start:
            self._header, _, self._held = start.partition(_BODY)
        return self._header is not None

    def _body(self, text: str) -> Iterator[Piece]:
        if _RECIPIENT.search(header := self._header or ""):
            self._arguments.append(text)
        elif text:
            yield Reasoning(text) if "analysis" in header else Text(text)

    def _end(self) -> Iterator[Piece]:
        header, arguments = self._header or "", "".join(self._arguments)
        self._header, self._arguments = None, []
        if recipient := _RECIPIENT.search(header):
            if is_cut(arguments):
                yield Text(header + _BODY + arguments)
            else:
                yield as_event(Call(recipient[1], json.loads(arguments)))
