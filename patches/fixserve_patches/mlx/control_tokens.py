"""Finds the control tokens of a Hugging Face tokenizer."""

from functools import partial
from typing import Any

from fixserve_patches.mlx.markup import template_of
from fixserve_patches.mlx.tokenizer_state import tokenizer_state
from fixserve_patches.shared.history.control_tokens import ControlTokens, tokens_of_a_break


def control_tokens_of(tokenizer: Any, processor: object = None) -> ControlTokens:
    """Return the tokens that a tool's result must not spell."""
    state = tokenizer_state(tokenizer)
    if state.control_tokens is None:
        added = getattr(tokenizer, "added_tokens_decoder", {}).values()
        special = [token.content for token in added if token.special]
        source, _ = template_of(tokenizer, processor)
        state.control_tokens = ControlTokens(special, (token.content for token in added), source)
    return state.control_tokens


def break_in(tokenizer: Any) -> list[int]:
    """Return the tokens that this tokenizer makes of a break."""
    return tokens_of_a_break(partial(tokenizer.encode, add_special_tokens=False))
