"""Tool calls and reasoning arrive as text, with their markup.

Learns from the model's own template how it writes them, and puts them into their own fields.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

from fixserve import Exchange, ModuleFix, Proceed, ReplyEditor, attached, current_exchange, set_note
from fixserve.protocol.paths import Body
from fixserve_patches.features.tool_calls.chat_editor import ChatEditor
from fixserve_patches.features.tool_calls.markup import Markup, learn_markup
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.template import TEMPLATE, has_own_template, render
from fixserve_patches.llama_cpp.adapter.upstream import Llama, model_of

_UNKNOWN = "This model's calls arrive as text, as its template shows no known way to write one."
_PROMPT_END = 16


@dataclass
class _Reply:
    """`markers` are tokens of the markup, which the server would leave out of the text."""

    markup: Markup | None = None
    tools: Sequence[Body] = ()
    markers: frozenset[int] = frozenset()
    editor: ChatEditor = field(default_factory=ChatEditor)


def _reply_of(exchange: Exchange) -> _Reply:
    return attached(exchange, "reply", _Reply)


def _edit(exchange: Exchange) -> ReplyEditor | None:
    return _reply_of(exchange).editor if exchange.request.is_chat else None


FIX = ModuleFix(__name__, serving=True, seams=(*TEMPLATE, model_of), reply_hooks=(_edit,))


def _learn(llama: Llama) -> tuple[Markup, frozenset[int]]:
    name = str(llama.chat_format).removeprefix("chat_template.").removeprefix("default")
    source = llama.metadata.get(f"tokenizer.chat_template.{name}".rstrip("."), "")
    markup = learn_markup(partial(render, llama), source)
    spelt = (model_of(llama).tokenize(tag.encode(), False, True) for tag in markup.tags)
    is_end = partial(upstream.native.llama_vocab_is_eog, model_of(llama).vocab)
    return markup, frozenset(token for tokens in spelt for token in tokens if not is_end(token))


@FIX.at(upstream.chatting)
def _chat(llama: Llama, /, tools: list[Body] | None = None, tool_choice: object = None) -> None:
    if (exchange := current_exchange()) and has_own_template(llama):
        reply = _reply_of(exchange)
        reply.markup, markers = attached(llama, "markup", lambda: _learn(llama))
        reply.tools = tools or () if tool_choice != "none" else ()
        reply.markers = markers if reply.tools or reply.markup.reasons else frozenset()
        if reply.tools:
            set_note(FIX.id, "" if reply.markup.calls else _UNKNOWN)


@FIX.at(upstream.completing)
def _complete(
    proceed: Proceed[Any], llama: Llama, /, prompt: list[int], grammar: object = None
) -> Iterator[object]:
    reply = _reply_of(exchange) if (exchange := current_exchange()) else _Reply()
    if reply.markup is None or grammar is not None:  # a grammar leaves no room for markup
        reply.markers = frozenset()
    elif reply.markup.reasons or (reply.tools and reply.markup.calls):
        end = llama.detokenize(prompt[-_PROMPT_END:], special=True).decode(errors="replace")
        reply.editor.reader = reply.markup.reader(end, reply.tools)
    yield from proceed()


@FIX.at(upstream.detokenizing)
def _detokenize(proceed: Proceed[bytes], /, tokens: Sequence[int], special: bool = False) -> bytes:
    markers = _reply_of(exchange).markers if (exchange := current_exchange()) else frozenset()
    if markers.isdisjoint(tokens):
        return proceed()
    runs = groupby(tokens, markers.__contains__)
    return b"".join(proceed(tokens=[*run], special=special or is_marker) for is_marker, run in runs)
