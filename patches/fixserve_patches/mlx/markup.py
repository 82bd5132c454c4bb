"""Finds what the template of a Hugging Face tokenizer shows of its model's markup."""

from collections.abc import Callable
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
        source, render = template_of(tokenizer, processor)
        state.markup = learn_markup(render, source)
    return state.markup


def template_of(tokenizer: Any, processor: object) -> tuple[str, Callable[..., str | None]]:
    """Return a template's source, and a `Render` for it that also takes its variables."""
    source = getattr(processor, "chat_template", None) or getattr(tokenizer, "chat_template", None)
    options = {"chat_template": source} if processor and source else {}

    def render(messages: list[Body], tools: list[Body] | None, /, **variables: Any) -> str | None:
        try:
            text = tokenizer.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=True,
                tokenize=False,
                **{**options, **variables},
            )
        except Exception:
            return None
        return str(text)

    return str(source or ""), render
