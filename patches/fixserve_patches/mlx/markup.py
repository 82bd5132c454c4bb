"""What the template of a Hugging Face tokenizer shows of its model's markup."""

from typing import Any

from fixserve import attached
from fixserve.protocol.paths import Body
from fixserve_patches.shared.tool_calls.markup import Markup, learn_markup

PROMPT_END = 16


def markup_of(tokenizer: Any, processor: object = None) -> Markup:
    def render(messages: list[Body], tools: list[Body] | None) -> str | None:
        options = {"chat_template": source} if processor and source else {}
        try:
            text = tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=True, tokenize=False, **options
            )
        except Exception:
            return None
        return str(text)

    source = getattr(processor, "chat_template", None) or getattr(tokenizer, "chat_template", None)
    return attached(tokenizer, "markup", lambda: learn_markup(render, str(source or "")))
