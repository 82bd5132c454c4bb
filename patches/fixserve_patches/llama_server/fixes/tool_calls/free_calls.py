"""Reads the calls in a reply that the model has written without the server's grammar.

With `tool_choice: "none"` the server leaves the tools in the prompt, and passes a call on as text.
"""

from collections.abc import Iterable
from functools import partial

from fixserve import Chunk, record
from fixserve.gateway.request import GatewayRequest
from fixserve.protocol.chat_writer import ChatFields, rewritten_ending, with_output
from fixserve.protocol.collecting import joined_calls
from fixserve.protocol.events import Event, Finish, Output, Reasoning, Text, ToolCall
from fixserve.protocol.paths import at
from fixserve_patches.gateway.endings import Ending
from fixserve_patches.llama_server.adapter.dialects import HAS_FREE_CALLS
from fixserve_patches.llama_server.fixes.tool_calls.any_order import (
    RETRIED,
    AskAgain,
    fits_its_tool,
)
from fixserve_patches.shared.tool_calls.markup import Markup, OneCall
from fixserve_patches.shared.tool_calls.options import ToolOptions
from fixserve_patches.shared.tool_calls.reader import BrokenCall, MarkupReader, Piece, Reader, Tag
from fixserve_patches.shared.tool_calls.recovery import STAND_IN_TAGS, tag_between


def as_free(request: GatewayRequest) -> GatewayRequest:
    """Return a chat with the same prompt, whose reply has no grammar and no parser for calls."""
    return request.with_fields(tool_choice="none", **{HAS_FREE_CALLS: True})


class FreeCalls(Ending):
    """Moves the calls of one choice from its text into their own field.

    If the first is broken or does not fit its tool, it takes those that `ask_again` gets instead.
    """

    def __init__(
        self,
        fix_id: str,
        markup: Markup,
        options: ToolOptions,
        is_stream: bool,
        ask_again: AskAgain,
    ) -> None:
        super().__init__()
        self._fix_id = fix_id
        self._options = options
        self._ask_again = ask_again
        reader = MarkupReader(
            markup.parser(options),
            STAND_IN_TAGS,
            streams=is_stream,
            repaired=partial(record, fix_id, "repaired"),
        )
        self._reader: Reader = OneCall(reader, fix_id) if options.single else reader
        self._fields = ChatFields(is_stream=is_stream)
        self._latest_kind: type[Event] | None = None
        self._thought: list[str] = []
        # The reader has made these of the chunks that are held.
        self._pieces: list[Output] = []
        # This is the place among those of a call that needs the grammar.
        self._failure: int | None = None

    @property
    def is_holding(self) -> bool:
        return self._failure is not None

    def note(self, event: Event) -> None:
        if isinstance(event, (Text, Reasoning)):
            self._take(self._reader.feed(tag_between(self._latest_kind, event) + event.text))
            self._latest_kind = type(event)
            if isinstance(event, Reasoning):
                self._thought.append(event.text)
        elif isinstance(event, Finish):
            self._take(self._reader.finish(is_cut=self.is_limited))

    def add(self, chunk: Chunk) -> list[Chunk]:
        return [edited for passing in super().add(chunk) for edited in self._with_pieces(passing)]

    async def settle(self) -> list[Chunk]:
        if not self.finish_reason:  # an error has ended it
            return [chunk for chunk in self.held if chunk.is_whole or not chunk.content]
        if self._failure is None:
            return [edited for chunk in self.held for edited in self._with_pieces(chunk)]
        record(self._fix_id, "retried", RETRIED)
        second = await self._ask_again("".join(self._thought))
        is_cut = Finish("length") in second
        if calls := joined_calls(second, is_limited=is_cut):
            pieces = [*self._pieces[: self._failure], *calls]
            return rewritten_ending(self.held, pieces, "length" if is_cut else "tool_calls")
        fields = ChatFields(is_stream=True)
        fields.of(self._pieces)
        return rewritten_ending(self.held, self._pieces, fields.finish_reason(self.finish_reason))

    def _take(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            if isinstance(piece, Tag):
                continue
            if self._failure is None and not self._fields.calls and self._needs_the_grammar(piece):
                calls = (n for n, each in enumerate(self._pieces) if isinstance(each, ToolCall))
                self._failure = next(calls, len(self._pieces))
            self._pieces.append(piece)

    def _needs_the_grammar(self, piece: Output) -> bool:
        if isinstance(piece, BrokenCall):  # whole calls before it show that the model can call
            return not any(isinstance(each, ToolCall) for each in self._pieces)
        if not (isinstance(piece, ToolCall) and piece.index is None):
            return False
        return not fits_its_tool(piece, self._options)

    def _with_pieces(self, chunk: Chunk) -> list[Chunk]:
        """Return a chunk with what the reader has made of it, or none if it would say nothing."""
        if not (chunk.has_data and chunk.content):
            return [chunk]
        pieces = self._pieces
        self._pieces = []
        fields = self._fields.of(pieces)
        given = at(chunk.json, ("choices", 0, "finish_reason"))
        reason = given and self._fields.finish_reason(given)
        said = [event for event in chunk.content if not isinstance(event, Finish)]
        if reason == given and list(map(_meaning, pieces)) == list(map(_meaning, said)):
            return [chunk]
        if not (fields or reason or at(chunk.json, ("choices", 0, "delta", "role"))):
            return []
        return [chunk.edited(lambda reply: with_output(reply, fields, reason))]


def _meaning(event: Event) -> object:
    """Return an event without the number of its choice."""
    return (isinstance(event, Text), event.text) if isinstance(event, (Text, Reasoning)) else event
