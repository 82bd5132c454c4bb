"""Tool calls and reasoning arrive as text, with their markup.

Puts them into their own fields, as the model's own template writes them. Delivers each call whose
meaning is certain, and all else as text.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from fixserve import Chunk, Exchange, ModuleFix, Proceed, ReplyEditor, current_exchange, set_note
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.markup import end_of
from fixserve_patches.llama_cpp.adapter.template import TEMPLATE, has_own_template
from fixserve_patches.llama_cpp.adapter.upstream import Llama, model_of, native
from fixserve_patches.llama_cpp.state import (
    current_request,
    loaded_model_of,
    markup_of,
    request_state_of,
)
from fixserve_patches.shared.tool_calls.chat_editor import ChatEditor
from fixserve_patches.shared.tool_calls.frames import FRAMES
from fixserve_patches.shared.tool_calls.options import tool_options_of
from fixserve_patches.shared.tool_calls.recovery import Recovery
from fixserve_patches.shared.tool_calls.unclosed import fail_unclosed_calls

_UNKNOWN = "This model's template shows no known way to write a call, so some may arrive as text."


def _editor_of(exchange: Exchange) -> ChatEditor:
    request = request_state_of(exchange)
    if request.editor is None:
        request.editor = ChatEditor(is_stream=exchange.request.streams)
    return request.editor


def _edit(exchange: Exchange) -> ReplyEditor | None:
    return _editor_of(exchange) if exchange.request.is_chat else None


class _NamedCall(ReplyEditor):
    """Checks a call to a named tool, which the server makes of whatever the model has written."""

    def __init__(self, exchange: Exchange) -> None:
        self._request = request_state_of(exchange)
        self._tool_options = tool_options_of(exchange.request.body)
        self._recovery = Recovery(FIX.id, self._tool_options)

    def edit(self, chunk: Chunk) -> Iterable[bytes]:
        other_format = self._request.other_format
        is_named = self._tool_options.named or (other_format and other_format.names_a_tool)
        return self._recovery.edit(chunk) if is_named else [chunk]

    def finish(self) -> Iterable[bytes]:
        return self._recovery.finish()


def _check(exchange: Exchange) -> ReplyEditor | None:
    tool_options = tool_options_of(exchange.request.body)
    return _NamedCall(exchange) if tool_options.named or tool_options.requires else None


FIX = ModuleFix(
    __name__,
    serving=True,
    seams=(*TEMPLATE, model_of),
    reply_hooks=(_edit, _check, fail_unclosed_calls),
)


def _markup_tokens_of(llama: Llama) -> frozenset[int]:
    """Return the tokens that spell the model's markup, but for those that end a reply."""
    loaded = loaded_model_of(llama)
    if loaded.markup_tokens is None:
        model = model_of(llama)
        closings = [closing for closing in FRAMES.values() if closing]
        tokens: set[int] = set()
        markup = markup_of(llama)
        for tag in (*markup.tags, markup.sample, *FRAMES, *closings):
            tokens.update(model.tokenize(tag.encode(), False, True))
        ends = {token for token in tokens if native.llama_vocab_is_eog(model.vocab, token)}
        loaded.markup_tokens = frozenset(tokens - ends)
    return loaded.markup_tokens


@FIX.before(upstream.chatting)
def _chat(llama: Llama, /) -> None:
    exchange = current_exchange()
    if exchange is None or not has_own_template(llama):
        return
    markup = markup_of(llama)
    request_state_of(exchange).markup = markup
    if exchange.request.body.get("tools"):
        set_note(FIX.id, "" if markup.calls else _UNKNOWN)


@FIX.around(upstream.completing)
def _complete(
    proceed: Proceed[Any], llama: Llama, /, prompt: list[int], grammar: object = None
) -> Iterator[object]:
    exchange = current_exchange()
    # A grammar of the server's leaves no room for markup.
    if exchange and grammar is None:
        _read_markup_in_the_reply(exchange, llama, prompt)
    yield from proceed()


def _read_markup_in_the_reply(exchange: Exchange, llama: Llama, prompt: list[int]) -> None:
    request = request_state_of(exchange)
    markup = request.markup
    tool_options = tool_options_of(exchange.request.body)
    if not markup or not (markup.reasons or markup.wrappers or tool_options.tools):
        return
    request.markup_tokens = _markup_tokens_of(llama)
    prompt_end = end_of(llama, prompt)
    editor = _editor_of(exchange)
    editor.reader = markup.reader(
        FIX.id, prompt_end, tool_options, streams=exchange.request.streams
    )
    editor.follows_markup = markup.is_reasoning_after(prompt_end)


@FIX.around(upstream.detokenizing)
def _detokenize(proceed: Proceed[bytes], /, tokens: Sequence[int], special: bool = False) -> bytes:
    """Spell out the special tokens of the markup, which upstream would leave out."""
    request = current_request()
    if request is None or request.markup_tokens.isdisjoint(tokens):
        return proceed()
    texts = []
    for is_markup, run in groupby(tokens, lambda token: token in request.markup_tokens):
        texts.append(proceed(tokens=list(run), special=special or is_markup))
    return b"".join(texts)
