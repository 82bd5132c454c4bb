"""A small slip loses a tool call, or the rest of the answer. gpt-oss's reasoning arrives as text.

Delivers each call whose meaning is certain, with its arguments' types, and all else as text.
"""

from copy import copy
from typing import Any

from fixserve import CallFormat, Changes, ModuleFix, current_exchange, set_note
from fixserve.protocol.chat_writer import ChatFields
from fixserve_patches.mlx.markup import PROMPT_END
from fixserve_patches.mlx_lm.adapter import server, types
from fixserve_patches.mlx_lm.adapter.marks import Marks, reply_markup, think_tags_of
from fixserve_patches.mlx_lm.adapter.state import request_state
from fixserve_patches.shared.stop_strings import StopStringBuffer
from fixserve_patches.shared.tool_calls.options import tool_options_of
from fixserve_patches.shared.tool_calls.reader import Piece, Reader, Tag
from fixserve_patches.shared.tool_calls.unclosed import fail_unclosed_calls

FIX = ModuleFix(__name__, wraps=[server.with_job], reply_hooks=(fail_unclosed_calls,))

# This text makes the handler send a chunk, whose fields are then filled in.
_PLACEHOLDER = "\ue000"
# A tokenizer that has one of these brings a format for whole replies.
_REPLY_FORMAT_ATTRIBUTES = ("response_transitions", "structural_markers")
_LEFT_TO_THE_SERVER = "The server reads this model's replies by a format of the model's own."


class _Reply:
    """Reads one reply in place of the handler, whose own way to find tool calls loses some."""

    def __init__(self, reader: Reader, marks: Marks, stops: list[str], is_stream: bool) -> None:
        self._reader = reader
        self._marks = marks
        self._cutter = StopStringBuffer(stops)
        self._fields = ChatFields(is_stream=is_stream)
        self._unsent: list[Piece] = []

    def read(self, response: types.Response) -> types.Response:
        """Read the text of a response, and return a copy for the handler that shows none of it."""
        text = self._cutter.take(self._marks.text_of(response))
        self._unsent += [piece for piece in self._reader.feed(text) if not isinstance(piece, Tag)]
        blank = copy(response)
        blank.text = _PLACEHOLDER if self._unsent else ""
        vars(blank)["state"] = "normal"  # not every release has this field
        return blank

    def take_unsent_fields(self, finish_reason: str | None) -> dict[str, object]:
        """Return the handler's arguments for all that has been read since the last call."""
        if finish_reason:
            self._unsent += self._reader.feed(self._cutter.take("", last=True))
            self._unsent += self._reader.finish(is_cut=self._marks.is_cut(finish_reason))
        fields = self._fields.of(self._unsent)
        self._unsent = []
        return {
            "text": fields.get("content", ""),
            "reasoning_text": fields.get("reasoning_content", ""),
            "tool_calls": fields.get("tool_calls", []),
            "finish_reason": finish_reason and self._fields.finish_reason(finish_reason),
        }


def _upstream_call_format(tokenizer: Any, tools: object) -> CallFormat | None:
    """Return the format of mlx-lm's own tool parser for this model, if it has one."""
    if not (tokenizer.has_tool_calling and tokenizer.tool_parser):
        return None

    def parse(text: str) -> Any:
        return tokenizer.tool_parser(text, tools)

    return CallFormat(tokenizer.tool_call_start, tokenizer.tool_call_end or "", parse)


@FIX.after(server.submitting)
def _read_reply(
    result: types.Submitted,
    owner: types.ResponseGenerator,
    /,
    request: types.CompletionRequest,
    generation_args: types.GenerationArguments,
) -> types.Submitted | None:
    """Take over the reading of a chat's reply, if it may hold anything that the handler loses."""
    exchange = current_exchange()
    if exchange is None or not exchange.request.is_chat:
        return None
    tokenizer: Any = owner.model_provider.tokenizer
    has_reply_format = any(getattr(tokenizer, name, None) for name in _REPLY_FORMAT_ATTRIBUTES)
    set_note(FIX.id, _LEFT_TO_THE_SERVER if has_reply_format else "")
    if has_reply_format:
        return None

    call_format = _upstream_call_format(tokenizer, request.tools)
    tool_options = tool_options_of(exchange.request.body)
    markup = reply_markup(tokenizer)
    may_hold_calls = call_format or tool_options.tools
    has_unknown_marks = markup.frames_answers or markup.thinking != think_tags_of(tokenizer)
    if not (may_hold_calls or has_unknown_marks):
        return None

    context, responses = result
    prompt_end = tokenizer.decode(context.prompt[-PROMPT_END:])
    streams = exchange.request.streams
    reader = markup.reader(FIX.id, prompt_end, tool_options, call_format, streams=streams)
    marks = Marks(tokenizer, is_reasoning=markup.is_reasoning_after(prompt_end))
    stops = [stop for stop in generation_args.stop_words if stop]
    reply = _Reply(reader, marks, stops, streams)
    request_state(exchange).take_unsent_fields = reply.take_unsent_fields
    return context, map(reply.read, responses)


@FIX.before(server.wording)
def _fill_in_fields(finish_reason: str | None) -> Changes:
    exchange = current_exchange()
    if exchange is None:
        return None
    take_unsent_fields = request_state(exchange).take_unsent_fields
    return take_unsent_fields(finish_reason) if take_unsent_fields else None
