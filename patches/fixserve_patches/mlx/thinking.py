"""Finds a tokenizer's controls of thinking, and closes a thought in MLX's logits."""

from collections.abc import Mapping
from typing import Any

from fixserve.protocol.paths import Body
from fixserve_patches.mlx.adapter.core import Array, Processor, as_list, mx
from fixserve_patches.mlx.markup import template_of
from fixserve_patches.mlx.tokenizer_state import tokenizer_state
from fixserve_patches.shared.thinking.closing import ThoughtCloser
from fixserve_patches.shared.thinking.controls import QUESTION, ThinkingControls, learn_controls
from fixserve_patches.shared.tool_calls.reply_parts import ReplyParts


def controls_of(
    tokenizer: Any, processor: object = None, flags: Mapping[str, object] | None = None
) -> ThinkingControls:
    """Return the controls of a model's template. `flags` are the variables that the server sets."""
    state = tokenizer_state(tokenizer)
    if state.thinking_controls is None:
        source, render = template_of(tokenizer, processor)

        def render_with(variables: Body) -> str | None:
            return render(QUESTION, None, **{**(flags or {}), **variables})

        state.thinking_controls = learn_controls(render_with, source)
    return state.thinking_controls


def closer_for(
    tokenizer: Any, parts: ReplyParts, budget: int | None, loop_fix: str | None
) -> ThoughtCloser | None:
    """Return the closer of a reply's thought, or None if nothing would ever be closed."""
    if parts.thought_tags is None or (budget is None and loop_fix is None):
        return None
    closing_tokens = tokenizer.encode(parts.closing, add_special_tokens=False)
    return ThoughtCloser(parts, closing_tokens, tokenizer.decode, budget, loop_fix)


def closing_thoughts(closer: ThoughtCloser) -> Processor:
    """Return a logits processor that leaves only the closer's token, when that has one."""
    prompt_length: int | None = None

    def process(seen: Array, logits: Array) -> Array:
        nonlocal prompt_length
        if prompt_length is None:
            prompt_length = len(seen)

        def written() -> list[int]:
            mx.async_eval(logits)  # the device goes on while the last token is waited for
            return as_list(seen[prompt_length:])

        token = closer.next_token(len(seen) - prompt_length, written)
        if token is None:
            return logits
        return mx.where(mx.arange(logits.shape[-1]) == token, mx.zeros_like(logits), -mx.inf)

    return process


def text_of_token(tokenizer: Any, token: int) -> str:
    """Return a token's text, even a special one's. To decode it each time would slow a reply."""
    texts = tokenizer_state(tokenizer).token_texts
    if token not in texts:
        texts[token] = tokenizer.decode([token])
    return texts[token]
