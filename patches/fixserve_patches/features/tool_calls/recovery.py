"""Checks what a server's own parser made of a reply, in any API, and mends it where it must."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from fixserve import Chunk, ReplyEditor, Request, record
from fixserve.host.activation import call_formats
from fixserve.protocol import sse
from fixserve.protocol.events import Event, Finish, Reasoning, Text, ToolCall
from fixserve_patches.features.apis.responses_finishing import is_cut_untold
from fixserve_patches.features.history.content import is_cut
from fixserve_patches.features.tool_calls.arguments import retyped
from fixserve_patches.features.tool_calls.frames import Parser
from fixserve_patches.features.tool_calls.markup import SECOND_CALL
from fixserve_patches.features.tool_calls.reader import MarkupReader, Piece, Tag
from fixserve_patches.features.tool_calls.rewriting import OPENINGS, Said, rewritten
from fixserve_patches.features.tool_calls.wishes import Wishes

# The server has taken the real tags away.
_THINKING = ("\0opens\0", "\0closes\0")
_IN_A_SENTENCE = re.compile(r"[\w,] ")


class Recovery(ReplyEditor):
    """Events pass until one may begin a call. What is right is then sent as it came, at the end."""

    def __init__(self, fix_id: str, request: Request, wishes: Wishes) -> None:
        self._request = request
        self._wishes = wishes
        self._repaired = partial(record, fix_id, "repaired")
        parser = Parser(wishes.tools, family="json", added=call_formats())
        self._reader = MarkupReader(parser, _THINKING, only_last=True, repaired=self._repaired)
        self._passed: list[Chunk] = []
        self._held: list[Chunk] = []
        self._pieces: list[Piece] = []
        self._kind: type[Event] | None = None
        self._reason = self._last = ""
        self._is_calling = self._is_shown = False

    def edit(self, chunk: Chunk) -> Iterator[bytes]:
        if not (chunk.is_whole or sse.has_data(chunk)):
            yield chunk
            return
        self._held.append(chunk)
        for event in (events := chunk.content):
            self._take(event)
        if chunk.is_whole:
            yield from self.finish()
        elif not (self._is_calling or self._reader.is_holding):
            # An event that opens a block waits for what is in it.
            is_opening = chunk.json.get("type") in OPENINGS
            if events or (len(self._held) == 1 and not is_opening):
                yield from self._held
                self._passed += self._held
                self._held, self._pieces = [], []

    def _take(self, event: Event) -> None:
        if isinstance(event, Finish):
            self._reason = event.reason or self._reason
        elif isinstance(event, ToolCall):
            self._is_shown |= not self._is_calling and self._only_shows()
            self._is_calling = True
        elif isinstance(event, Reasoning) and self._kind is Text:
            self._pieces.append(event)
        elif isinstance(event, (Text, Reasoning)):
            was, self._kind = self._kind is Reasoning, type(event)
            tag = _THINKING[was] if was != isinstance(event, Reasoning) else ""
            self._last = (self._last + event.text)[-2:]
            self._pieces += self._reader.feed(tag + event.text)
            self._is_calling |= any(isinstance(piece, ToolCall) for piece in self._pieces[-2:])

    def _only_shows(self) -> bool:
        """The server's grammar lets no text follow a call, so only what came before can tell."""
        if self._kind is not Text or self._wishes.requires:
            return False
        return self._reader.prose.shows_only() or bool(_IN_A_SENTENCE.fullmatch(self._last))

    def finish(self) -> Iterator[bytes]:
        held, self._held = self._held, []
        if not self._reason or not held:  # an error has ended it, or nothing is left
            yield from (c for c in held if c.is_whole or ToolCall not in map(type, c.content))
            return
        is_limited = self._reason == "length" or any(map(self._is_cut_untold, held))
        own = joined_calls(event for chunk in held for event in chunk.content)
        # Beside a real call, one in the reasoning was a draft.
        self._pieces += self._reader.finish(is_cut=is_limited or bool(own))
        has_found = any(isinstance(piece, ToolCall) for piece in self._pieces)
        checked = [*self._checked(own, is_limited)]
        pieces = self._with_one_call(
            [p for p in (*self._pieces, *checked) if not isinstance(p, Tag)]
        )
        if not has_found and [p for p in pieces if isinstance(p, ToolCall)] == own == checked:
            yield from held
            return
        has_calls = any(isinstance(piece, ToolCall) for piece in pieces)
        is_limited |= any(is_cut(call.arguments) for call in own[-1:])
        reason = "length" if is_limited else "tool_calls" if has_calls else "stop"
        yield from rewritten(self._passed, held, pieces, reason)

    def _is_cut_untold(self, chunk: Chunk) -> bool:
        return is_cut_untold(chunk.json.get("response", chunk.json), self._request.body)

    def _checked(self, calls: Sequence[ToolCall], is_limited: bool) -> Iterator[Said]:
        for call in calls:
            # At a limit, the server may have closed the last one's JSON itself.
            is_broken = is_cut(call.arguments) or (is_limited and call is calls[-1])
            if is_broken or self._is_shown:
                self._repaired("sent a call that broke off or was only shown as text")
                yield Text(f"{call.name}({call.arguments}")
                continue
            given = json.loads(call.arguments)
            if (arguments := retyped(given, self._wishes.tools.get(call.name))) != given:
                self._repaired("a call with a mistyped value")
                call = replace(call, arguments=json.dumps(arguments, ensure_ascii=False))
            yield call

    def _with_one_call(self, pieces: list[Said]) -> list[Said]:
        extra = [id(p) for p in pieces if isinstance(p, ToolCall)][1:] * self._wishes.single
        if extra:
            self._repaired(SECOND_CALL)
        return [piece for piece in pieces if id(piece) not in extra]


def joined_calls(events: Iterable[Event]) -> list[ToolCall]:
    calls: dict[int, list[ToolCall]] = {}
    for event in events:
        if isinstance(event, ToolCall) and event.index is not None:
            calls.setdefault(event.index, []).append(event)
    return [*map(_joined, calls.values())]


def _joined(pieces: Sequence[ToolCall]) -> ToolCall:
    name = next((piece.name for piece in pieces if piece.name), "")
    return ToolCall(None, name, "".join(p.arguments for p in pieces) or "{}", id=pieces[0].id)
