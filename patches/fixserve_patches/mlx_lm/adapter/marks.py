"""Gives the text of a reply's tokens as the model wrote it, whatever a release has taken out."""

from importlib import import_module
from typing import Any

from fixserve_patches.mlx_lm.adapter.types import Response


class Marks:
    """0.31.3 blanks a mark and tells its tokens. 0.31.2 drops it, and tells only the new state."""

    def __init__(self, tokenizer: Any, *, is_reasoning: bool) -> None:
        self._tokenizer = tokenizer
        self._are_dropped = import_module("mlx_lm").__version__ == "0.31.2"
        self._state = "reasoning" if is_reasoning else "normal"
        self._is_at_the_end = False

    def text_of(self, response: Response) -> str:
        """Without the token that ends the reply."""
        tokenizer, mark = self._tokenizer, getattr(response, "match", None)
        text: str = tokenizer.decode(mark) if mark else response.text
        self._is_at_the_end = response.token in tokenizer.eos_token_ids
        if self._is_at_the_end:
            return text.removesuffix(tokenizer.decode([response.token]))
        if self._are_dropped and (state := vars(response)["state"]) != self._state:
            closing = {"reasoning": tokenizer.think_end, "tool": tokenizer.tool_call_end}
            opening = {"reasoning": tokenizer.think_start, "tool": tokenizer.tool_call_start}
            text = f"{closing.get(self._state) or ''}{opening.get(state, '')}{text}"
            self._state = state
        return text

    def is_cut(self, finish_reason: str) -> bool:
        """Whether anything but the model has ended the reply."""
        return finish_reason == "length" if self._are_dropped else not self._is_at_the_end
