"""Finds what the template of a Hugging Face tokenizer shows of its model's markup."""

from typing import Any

from fixserve.protocol.paths import Body
from fixserve_patches.mlx.tokenizer_state import tokenizer_state
from fixserve_patches.shared.tool_calls.markup import Markup, learn_markup

# This much of a prompt's end shows whether the reply begins inside reasoning.
PROMPT_END = 16  # tokens
PROMPT_END_CHARACTERS = 200


def markup_of(tokenizer: Any, processor: object = None) -> Markup:
    """Return how the model writes tool calls and reasoning. A processor's template comes first."""
    state = tokenizer_state(tokenizer)
    if state.markup is None:
        state.markup = _learn(tokenizer, processor)
    return state.markup


def _learn(tokenizer: Any, processor: object) -> Markup:
    source = getattr(processor, "chat_template", None) or getattr(tokenizer, "chat_template", None)
    options = {"chat_template": source} if processor and source else {}

    def render(messages: list[Body], tools: list[Body] | None) -> str | None:
        try:
            text = tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=True, tokenize=False, **options
            )
        except Exception:
            return None
        return str(text)

    return learn_markup(render, str(source or ""))
