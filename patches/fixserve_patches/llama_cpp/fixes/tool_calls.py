"""Tool calls and reasoning arrive as text, with their markup.

Puts them into their own fields, as the model's own template writes them. Delivers each call whose
meaning is certain, and all else as text.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

from fixserve import Exchange, ModuleFix, Proceed, ReplyEditor, attached, current_exchange, set_note
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.markup import end_of, markup_of
from fixserve_patches.llama_cpp.adapter.template import TEMPLATE, has_own_template
from fixserve_patches.llama_cpp.adapter.upstream import Llama, model_of
from fixserve_patches.shared.tool_calls.chat_editor import ChatEditor
from fixserve_patches.shared.tool_calls.frames import FRAMES
from fixserve_patches.shared.tool_calls.markup import Markup
from fixserve_patches.shared.tool_calls.options import tool_options_of
from fixserve_patches.shared.tool_calls.recovery import Recovery

_UNKNOWN = "This model's template shows no known way to write a call, so some may arrive as text."


@dataclass
class _Reply:
    """`markers` are tokens of the markup, which the server would leave out of the text."""

    editor: ChatEditor
    markup: Markup | None = None
    markers: frozenset[int] = frozenset()


def _reply_of(exchange: Exchange) -> _Reply:
    editor = partial(ChatEditor, is_stream=exchange.request.streams)
    return attached(exchange, "reply", lambda: _Reply(editor()))


def _edit(exchange: Exchange) -> ReplyEditor | None:
    return _reply_of(exchange).editor if exchange.request.is_chat else None


def _check(exchange: Exchange) -> ReplyEditor | None:
    """The server itself makes a call to a named tool of whatever the model has written."""
    tool_options = tool_options_of(exchange.request.body)
    return Recovery(FIX.id, exchange.request, tool_options) if tool_options.named else None


FIX = ModuleFix(__name__, serving=True, seams=(*TEMPLATE, model_of), reply_hooks=(_edit, _check))


def _markers(llama: Llama) -> frozenset[int]:
    tags = (*markup_of(llama).tags, *FRAMES, *filter(None, FRAMES.values()))
    is_end = partial(upstream.native.llama_vocab_is_eog, model_of(llama).vocab)
    spelt = (model_of(llama).tokenize(tag.encode(), False, True) for tag in tags)
    return frozenset(token for tokens in spelt for token in tokens if not is_end(token))


@FIX.before(upstream.chatting)
def _chat(llama: Llama, /) -> None:
    if (exchange := current_exchange()) and has_own_template(llama):
        _reply_of(exchange).markup = markup = markup_of(llama)
        if exchange.request.body.get("tools"):
            set_note(FIX.id, "" if markup.calls else _UNKNOWN)


@FIX.around(upstream.completing)
def _complete(
    proceed: Proceed[Any], llama: Llama, /, prompt: list[int], grammar: object = None
) -> Iterator[object]:
    # A grammar of the server's leaves no room for markup.
    if (exchange := current_exchange()) and grammar is None:
        reply, tool_options = _reply_of(exchange), tool_options_of(exchange.request.body)
        if reply.markup and (reply.markup.reasons or tool_options.tools):
            reply.markers = attached(llama, "markers", lambda: _markers(llama))
            reply.editor.reader = reply.markup.reader(
                FIX.id, end := end_of(llama, prompt), tool_options
            )
            reply.editor.follows_markup = reply.markup.is_reasoning_after(end)
    yield from proceed()


@FIX.around(upstream.detokenizing)
def _detokenize(proceed: Proceed[bytes], /, tokens: Sequence[int], special: bool = False) -> bytes:
    markers = _reply_of(exchange).markers if (exchange := current_exchange()) else frozenset()
    if markers.isdisjoint(tokens):
        return proceed()
    runs = groupby(tokens, markers.__contains__)
    return b"".join(proceed(tokens=[*run], special=special or is_marker) for is_marker, run in runs)
