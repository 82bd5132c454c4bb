"""Knows the marks in a reply, and gives its text with them, whatever a release has taken out."""

from dataclasses import replace
from importlib import import_module
from typing import Any

from fixserve_patches.mlx.markup import PROMPT_END, markup_of
from fixserve_patches.mlx_lm.adapter.types import Response
from fixserve_patches.shared.tool_calls.markup import Markup
from fixserve_patches.shared.tool_calls.options import ToolOptions
from fixserve_patches.shared.tool_calls.reply_parts import ReplyParts


def think_tags_of(tokenizer: Any) -> tuple[str, str] | None:
    """Return the tags of reasoning that mlx-lm itself has found in the vocabulary."""
    return (tokenizer.think_start, tokenizer.think_end) if tokenizer.has_thinking else None


def reply_markup(tokenizer: Any) -> Markup:
    """Return the template's markup, with mlx-lm's tags of reasoning if that shows none."""
    markup = markup_of(tokenizer)
    return replace(markup, thinking=markup.thinking or think_tags_of(tokenizer))


def reply_parts(
    fix_id: str, tokenizer: Any, prompt: list[int], tool_options: ToolOptions
) -> ReplyParts:
    """Return the markup of the reply to a prompt."""
    prompt_end = tokenizer.decode(prompt[-PROMPT_END:])
    return ReplyParts(fix_id, reply_markup(tokenizer), prompt_end, tool_options)


class Marks:
    """Puts the marks around reasoning and tool calls back into the text of one reply.

    0.31.3 blanks a mark and gives its tokens. 0.31.2 drops it, and gives only the new state.
    """

    def __init__(self, tokenizer: Any, *, is_reasoning: bool) -> None:
        self._tokenizer = tokenizer
        self._are_dropped = import_module("mlx_lm").__version__ == "0.31.2"
        self._state = "reasoning" if is_reasoning else "normal"
        self._has_model_ended = False

    def text_of(self, response: Response) -> str:
        """Return the text of the next response, without the token that ends the reply."""
        tokenizer = self._tokenizer
        mark = getattr(response, "match", None)
        text: str = tokenizer.decode(mark) if mark else response.text
        self._has_model_ended = response.token in tokenizer.eos_token_ids
        if self._has_model_ended:
            return text.removesuffix(tokenizer.decode([response.token]))
        if self._are_dropped and mark == ():
            # Mistral's calls have no closing mark. That empty one matches the first token after
            # the opening mark, so no response ever has the state of a call.
            return f"{self._marks_into('normal')}{tokenizer.tool_call_start}{text}"
        if self._are_dropped:
            return self._marks_into(vars(response)["state"]) + text
        return text

    def is_cut(self, finish_reason: str) -> bool:
        """Return whether anything but the model has ended the reply."""
        if self._are_dropped:
            return finish_reason == "length"
        return not self._has_model_ended

    def _marks_into(self, state: str) -> str:
        """Move on to `state`, and return the marks that the model wrote to get there."""
        if state == self._state:
            return ""
        tokenizer = self._tokenizer
        closing = {"reasoning": tokenizer.think_end, "tool": tokenizer.tool_call_end}
        opening = {"reasoning": tokenizer.think_start, "tool": tokenizer.tool_call_start}
        marks = f"{closing.get(self._state) or ''}{opening.get(state, '')}"
        self._state = state
        return marks
