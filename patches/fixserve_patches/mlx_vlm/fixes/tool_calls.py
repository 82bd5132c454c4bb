"""A small slip turns a tool call into an error or into text, and one that broke off is streamed.

Delivers each call whose meaning is certain, once it is whole, and all else as text.
"""

import json
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from fixserve import CallFormat, Exchange, ModuleFix, Proceed, attached, current_exchange, set_note
from fixserve.protocol.events import Reasoning, ToolCall
from fixserve_patches.mlx.markup import markup_of
from fixserve_patches.mlx_vlm.adapter import server, upstream
from fixserve_patches.shared.tool_calls.options import tool_options_of
from fixserve_patches.shared.tool_calls.reader import Piece, Reader, Tag

FIX = ModuleFix(__name__, serving=True, affects=upstream.STAGED)

# The server gets each call between marks that no model can write, and reads it in all its APIs.
_OPENING, _CLOSING = (f"\ue000{secrets.token_hex(8)}" for _ in range(2))
_STAND_IN = SimpleNamespace(
    __name__="fixserve",
    tool_call_start=_OPENING,
    tool_call_end=_CLOSING,
    parse_tool_call=lambda text, tools=None: json.loads(text),
)
# Their marks stand around other messages too.
_LEFT_TO_THE_SERVER = ("inkling", "atem")
_OF_PAUSES = ("resumable", "continuation", "continue_final_message")
_THINKING = ("<think>", "</think>")
_KNOWN_THINKING = (_THINKING[0], "<|channel>thought", "<mm:think>", "<|START_THINKING|>")


@dataclass
class Calls:
    """Of one request. `own` is the server's parser, if the stand-in `has_its_place`."""

    has_its_place: bool = False
    own: Any = None


def calls_of(exchange: Exchange) -> Calls:
    return attached(exchange, "calls", Calls)


def _exchange() -> Exchange | None:
    """A reply that can be paused goes on from the server's own record, so it is left alone."""
    exchange = current_exchange()
    return None if exchange and any(map(exchange.request.body.get, _OF_PAUSES)) else exchange


@FIX.after(server.choosing_tool_parser)
def _choose(result: str | None, /) -> str | None:
    exchange = _exchange()
    has_tools = exchange and exchange.request.body.get("tools")
    return _STAND_IN.__name__ if has_tools and result is None else None


@FIX.around(server.loading_tool_parser)
def _load(proceed: Proceed[object], /, tool_parser_type: str) -> object:
    if not ((exchange := _exchange()) and exchange.request.body.get("tools")):
        return proceed()
    is_left = tool_parser_type in _LEFT_TO_THE_SERVER
    set_note(FIX.id, "This model's calls are left to the server's parser." if is_left else "")
    if is_left:
        return proceed()
    calls = calls_of(exchange)
    calls.has_its_place = True
    calls.own = None if tool_parser_type == _STAND_IN.__name__ else proceed()
    return _STAND_IN


class _Rewriter:
    """If it `renames`, reasoning gets tags that the server knows."""

    def __init__(self, reader: Reader, *, renames: bool, has_stops: bool) -> None:
        self._reader = reader
        self._renames = renames
        self._has_stops = has_stops
        self._is_reasoning = False

    def next_of(self, items: Any) -> object:
        item = next(items)
        pieces = [*self._reader.feed(item.text)]
        if item.finish_reason:
            pieces += self._reader.finish(is_cut=item.finish_reason != "stop" or self._has_stops)
        return replace(item, text="".join(self._texts(pieces)))

    def _texts(self, pieces: Iterable[Piece]) -> Iterator[str]:
        for piece in pieces:
            if self._renames and self._is_reasoning != isinstance(piece, Reasoning):
                yield _THINKING[self._is_reasoning]
                self._is_reasoning = not self._is_reasoning
            if isinstance(piece, ToolCall):
                call = json.dumps({"name": piece.name, "arguments": piece.arguments})
                # The server would take tags out of its strings.
                yield _OPENING + call.replace("<", r"\u003c") + _CLOSING
            elif not (self._renames and isinstance(piece, Tag)):
                yield piece.text


@FIX.around(server.submitting)
def _submit(proceed: Proceed[Any], owner: Any, /, prompt: object, args: object = None) -> object:
    if not ((exchange := _exchange()) and exchange.request.is_chat and args):
        return proceed()
    calls, body = calls_of(exchange), exchange.request.body
    markup = markup_of(owner.tokenizer, owner.processor)
    renames = markup.reasons and (markup.thinking or [""])[0] not in _KNOWN_THINKING
    renames &= not getattr(owner.tokenizer, "response_template", None)  # the server reads by that
    if not (calls.has_its_place or renames):
        return proceed()
    tool_options, own = tool_options_of(body if calls.has_its_place else {}), None
    if calls.own:
        parse = partial(calls.own.parse_tool_call, tools=tool_options.as_chat_tools)
        own = CallFormat(calls.own.tool_call_start, calls.own.tool_call_end, parse)
    reader = markup.reader(FIX.id, str(prompt)[-200:], tool_options, own)
    rewriter = _Rewriter(reader, renames=renames, has_stops=bool(body.get("stop")))
    vars(args)["skip_special_tokens"] = False
    context, items = proceed()
    return context, server.ReplyItems(items, partial(rewriter.next_of, items))
