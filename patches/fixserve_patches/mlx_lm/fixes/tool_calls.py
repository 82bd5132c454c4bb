"""A small slip loses a tool call, or the rest of the answer. gpt-oss's reasoning arrives as text.

Delivers each call whose meaning is certain, with its arguments' types, and all else as text.
"""

from copy import copy
from dataclasses import replace
from typing import Any

from fixserve import CallFormat, Changes, ModuleFix, attached, current_exchange, set_note
from fixserve_patches.mlx.markup import PROMPT_END, markup_of
from fixserve_patches.mlx_lm.adapter import server, types
from fixserve_patches.mlx_lm.adapter.marks import Marks
from fixserve_patches.shared.stop_strings import Cutter
from fixserve_patches.shared.tool_calls.chat_editor import ChatFields
from fixserve_patches.shared.tool_calls.options import tool_options_of
from fixserve_patches.shared.tool_calls.reader import Piece, Reader, Tag

FIX = ModuleFix(__name__, wraps=[server.with_job])

# Makes the handler send a chunk, whose fields are then filled in.
_PLACEHOLDER = "\ue000"
_OWN_FORMAT = "The server reads this model's replies by a format of the model's own."


class _Reply:
    """It takes the text from the handler, whose own way to find calls loses some."""

    def __init__(self, reader: Reader, marks: Marks, stops: list[str], is_stream: bool) -> None:
        self._reader = reader
        self._marks = marks
        self._cutter = Cutter(stops)
        self._fields = ChatFields(is_stream=is_stream)
        self._unsent: list[Piece] = []

    def take(self, given: types.Response) -> types.Response:
        text = self._marks.text_of(given)
        self._unsent += (
            p for p in self._reader.feed(self._cutter.take(text)) if type(p) is not Tag
        )
        response = copy(given)
        vars(response).update(text=_PLACEHOLDER * bool(self._unsent), state="normal")
        return response

    def wording(self, reason: str | None) -> dict[str, object]:
        if reason:
            self._unsent += self._reader.feed(self._cutter.take("", last=True))
            self._unsent += self._reader.finish(is_cut=self._marks.is_cut(reason))
        fields, self._unsent = self._fields.of(self._unsent), []
        return {
            "text": fields.get("content", ""),
            "reasoning_text": fields.get("reasoning_content", ""),
            "tool_calls": fields.get("tool_calls", []),
            "finish_reason": "tool_calls" if reason == "stop" and self._fields.calls else reason,
        }


def _own_format(tokenizer: Any, tools: object) -> CallFormat | None:
    def parse(text: str) -> Any:
        return tokenizer.tool_parser(text, tools)

    if not (tokenizer.has_tool_calling and tokenizer.tool_parser):
        return None
    return CallFormat(tokenizer.tool_call_start, tokenizer.tool_call_end or "", parse)


@FIX.after(server.submitting)
def _submit(
    result: types.Submitted,
    owner: types.ResponseGenerator,
    /,
    request: types.CompletionRequest,
    generation_args: types.GenerationArguments,
) -> object:
    if (exchange := current_exchange()) is None or not exchange.request.is_chat:
        return None
    tokenizer: Any = owner.model_provider.tokenizer
    is_left = any(
        getattr(tokenizer, n, None) for n in ("response_transitions", "structural_markers")
    )
    set_note(FIX.id, _OWN_FORMAT if is_left else "")
    markup, own = markup_of(tokenizer), _own_format(tokenizer, request.tools)
    its_tags = (tokenizer.think_start, tokenizer.think_end) if tokenizer.has_thinking else None
    tool_options, markup = (
        tool_options_of(exchange.request.body),
        replace(markup, thinking=markup.thinking or its_tags),
    )
    if is_left or not (
        own or tool_options.tools or markup.has_channels or markup.thinking != its_tags
    ):
        return None
    end = tokenizer.decode(result[0].prompt[-PROMPT_END:])
    reader = markup.reader(FIX.id, end, tool_options, own)
    marks = Marks(tokenizer, is_reasoning=markup.is_reasoning_after(end))
    stops = [stop for stop in generation_args.stop_words if stop]
    reply = _Reply(reader, marks, stops, exchange.request.streams)
    attached(exchange, "replies", list[_Reply])[:] = [reply]
    return result[0], map(reply.take, result[1])


@FIX.before(server.wording)
def _word(finish_reason: str | None) -> Changes:
    replies = (
        attached(exchange, "replies", list[_Reply]) if (exchange := current_exchange()) else []
    )
    return replies[0].wording(finish_reason) if replies else None
