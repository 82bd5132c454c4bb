"""A small slip turns a tool call into an error or into text, and one that broke off is streamed.

Delivers each call whose meaning is certain, and all else as text.
"""

import json
import secrets
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from fixserve import (
    CallFormat,
    Exchange,
    ModuleFix,
    Proceed,
    ReplyEditor,
    current_exchange,
    set_note,
)
from fixserve.protocol.events import Reasoning, ToolCall
from fixserve.protocol.openai import Chat
from fixserve_patches.mlx.markup import PROMPT_END_CHARACTERS, markup_of
from fixserve_patches.mlx_vlm.adapter import server, upstream
from fixserve_patches.mlx_vlm.state import request_state
from fixserve_patches.mlx_vlm.streamed_calls import PLACEHOLDER, StreamedCalls
from fixserve_patches.shared.tool_calls.markup import Markup
from fixserve_patches.shared.tool_calls.options import tool_options_of
from fixserve_patches.shared.tool_calls.reader import Piece, Reader, Tag, Wrapper
from fixserve_patches.shared.tool_calls.unclosed import fail_unclosed_calls


def _streams_calls(exchange: Exchange) -> bool:
    request = exchange.request
    is_a_chat_completion = isinstance(request.dialect, Chat)
    return is_a_chat_completion and request.streams and bool(request.body.get("tools"))


def _edit(exchange: Exchange) -> ReplyEditor | None:
    return StreamedCalls(request_state(exchange).call_pieces) if _streams_calls(exchange) else None


FIX = ModuleFix(
    __name__, serving=True, affects=upstream.STAGED, reply_hooks=(_edit, fail_unclosed_calls)
)

# The server gets each call between marks that no model can write, and reads it in all its APIs.
_OPENING = f"\ue000{secrets.token_hex(8)}"
_CLOSING = f"\ue000{secrets.token_hex(8)}"
_STAND_IN = SimpleNamespace(
    __name__="fixserve",
    tool_call_start=_OPENING,
    tool_call_end=_CLOSING,
    parse_tool_call=lambda text, tools=None: json.loads(text),
)
# These parsers' calls are messages, whose headers a template for responses must find.
_LEFT_TO_THE_SERVER = ("inkling", "atem")
_FIELDS_OF_PAUSES = ("resumable", "continuation", "continue_final_message")
_THINKING_START = "<think>"
_THINKING_END = "</think>"
_KNOWN_THINKING_STARTS = (_THINKING_START, "<|channel>thought", "<mm:think>", "<|START_THINKING|>")


def _exchange_to_rewrite() -> Exchange | None:
    """Return the current exchange, unless its reply can be paused.

    Such a reply goes on from the server's own record, so it is left alone.
    """
    exchange = current_exchange()
    if exchange is None or any(exchange.request.body.get(name) for name in _FIELDS_OF_PAUSES):
        return None
    return exchange


@FIX.after(server.choosing_tool_parser)
def _choose_stand_in(result: str | None, /, processor: object) -> str | None:
    """Choose the stand-in for a model for which the server has no parser."""
    exchange = _exchange_to_rewrite()
    if exchange is None or not exchange.request.body.get("tools"):
        return None
    tokenizer = getattr(processor, "tokenizer", processor)
    request_state(exchange).has_response_template = _has_a_response_template(tokenizer)
    return _STAND_IN.__name__ if result is None else None


@FIX.around(server.loading_tool_parser)
def _replace_parser(proceed: Proceed[object], /, tool_parser_type: str) -> object:
    exchange = _exchange_to_rewrite()
    if exchange is None or not exchange.request.body.get("tools"):
        return proceed()
    state = request_state(exchange)
    if tool_parser_type in _LEFT_TO_THE_SERVER and state.has_response_template:
        set_note(FIX.id, "This model's calls are left to the server's parser.")
        return proceed()
    set_note(FIX.id, "")
    state.is_tool_parser_replaced = True
    state.own_tool_parser = None if tool_parser_type == _STAND_IN.__name__ else proceed()
    return _STAND_IN


class _Rewriter:
    """Rewrites a reply's text, so that its tool calls are in the format of the stand-in.

    If it `retags_reasoning`, the reasoning also gets tags that the server knows. With a queue
    of `streamed` pieces, the calls go there, and the text gets a placeholder for each.
    """

    def __init__(
        self,
        reader: Reader,
        streamed: deque[ToolCall] | None,
        *,
        retags_reasoning: bool,
        has_stops: bool,
    ) -> None:
        self._reader = reader
        self._streamed = streamed
        self._retags_reasoning = retags_reasoning
        self._has_stops = has_stops
        self._is_reasoning = False

    def next_of(self, items: Any) -> object:
        """Return the next of the server's items, with its text rewritten."""
        item = next(items)
        pieces = list(self._reader.feed(item.text))
        if item.finish_reason:
            pieces += self._reader.finish(is_cut=item.finish_reason != "stop" or self._has_stops)
        return replace(item, text="".join(self._texts(pieces)))

    def _texts(self, pieces: Iterable[Piece]) -> Iterator[str]:
        for piece in pieces:
            if isinstance(piece, Wrapper):
                continue
            if self._retags_reasoning and self._is_reasoning != isinstance(piece, Reasoning):
                yield _THINKING_END if self._is_reasoning else _THINKING_START
                self._is_reasoning = not self._is_reasoning
            if isinstance(piece, ToolCall) and self._streamed is not None:
                self._streamed.append(piece)
                yield PLACEHOLDER
            elif isinstance(piece, ToolCall):
                call = json.dumps({"name": piece.name, "arguments": piece.arguments})
                # The server would take tags out of its strings.
                yield _OPENING + call.replace("<", r"\u003c") + _CLOSING
            elif not (self._retags_reasoning and isinstance(piece, Tag)):
                yield piece.text


def _has_unknown_reasoning_tags(markup: Markup, tokenizer: object) -> bool:
    """Return whether the model reasons between tags that the server would take for text."""
    if not markup.reasons or _has_a_response_template(tokenizer):
        return False
    return not markup.thinking or markup.thinking[0] not in _KNOWN_THINKING_STARTS


def _has_a_response_template(tokenizer: object) -> bool:
    """Return whether the server reads a reply by a template, which needs all of its marks."""
    return bool(getattr(tokenizer, "response_template", None))


@FIX.around(server.submitting)
def _rewrite_reply(
    proceed: Proceed[Any], owner: Any, /, prompt: object, args: Any = None
) -> object:
    exchange = _exchange_to_rewrite()
    if not (exchange and exchange.request.is_chat and args):
        return proceed()
    state = request_state(exchange)
    markup = markup_of(owner.tokenizer, owner.processor)
    retags_reasoning = _has_unknown_reasoning_tags(markup, owner.tokenizer)
    if _has_a_response_template(owner.tokenizer):
        markup = replace(markup, wrappers=())
    if not (state.is_tool_parser_replaced or retags_reasoning or markup.wrappers):
        return proceed()

    body = exchange.request.body
    tool_options = tool_options_of(body if state.is_tool_parser_replaced else {})
    own_format = None
    if parser := state.own_tool_parser:
        parse = partial(parser.parse_tool_call, tools=tool_options.as_chat_tools)
        own_format = CallFormat(parser.tool_call_start, parser.tool_call_end, parse)
    streams = _streams_calls(exchange)
    prompt_end = str(prompt)[-PROMPT_END_CHARACTERS:]
    reader = markup.reader(FIX.id, prompt_end, tool_options, own_format, streams=streams)
    streamed = state.call_pieces if streams else None
    has_stops = bool(body.get("stop"))
    rewriter = _Rewriter(reader, streamed, retags_reasoning=retags_reasoning, has_stops=has_stops)

    args.skip_special_tokens = False
    context, items = proceed()
    return context, server.ReplyItems(items, partial(rewriter.next_of, items))
