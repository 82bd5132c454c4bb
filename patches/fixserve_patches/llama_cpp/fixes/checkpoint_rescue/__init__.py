"""Hybrid and sliding-window models read the whole prompt again on each turn.

Saves the state that cannot be trimmed at each turn boundary, within a byte budget, and resumes from
the nearest checkpoint. A conversation that gives way to another is copied out and comes back.
"""

from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

from fixserve import ModuleFix, Proceed
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.context_state import (
    CONTEXT_STATE,
    contents_of,
    memory_of,
    start_over,
    weights_of,
)
from fixserve_patches.llama_cpp.adapter.upstream import Llama, model_of
from fixserve_patches.llama_cpp.fixes.checkpoint_rescue.context_switcher import (
    ContextSwitcher,
    Hints,
)
from fixserve_patches.llama_cpp.state import loaded_model_of
from fixserve_patches.shared.checkpoints.tokens import pack
from fixserve_patches.shared.checkpoints.turns import Message, Turns

FIX = ModuleFix(__name__, requires=("llama-cpp.graceful-decode",), seams=(*CONTEXT_STATE, model_of))

_NO_TOKEN = -1


def _switcher_of(llama: Llama) -> ContextSwitcher | None:
    """Return the model's switcher, or None if the model takes no checkpoints."""
    model = loaded_model_of(llama)
    if model.switcher is None:
        memory = memory_of(llama)
        if not memory.needs_checkpoints or upstream.sees_images(llama):
            return None
        model.switcher = ContextSwitcher(memory, weights_of(llama).key)
    model.switcher.use_weights(weights_of(llama).key)
    return model.switcher


def _learn_turns(llama: Llama) -> Turns:
    """Find out how the model's own template ends a turn."""
    model = model_of(llama)

    def text_of(token: int) -> str:
        return "" if token == _NO_TOKEN else model.token_get_text(token)

    formatter = import_module("llama_cpp.llama_chat_format").Jinja2ChatFormatter(
        template=llama.metadata.get("tokenizer.chat_template", ""),
        eos_token=text_of(llama.token_eos()),
        bos_token=text_of(llama.token_bos()),
    )
    return Turns(
        lambda messages, **options: formatter(messages=messages, **options).prompt,
        lambda text: model.tokenize(text.encode(), False, True),
    )


@FIX.before(upstream.chatting)
def _chat(llama: Llama, /, messages: list[Message], tools: object = None) -> None:
    if switcher := _switcher_of(llama):
        switcher.hints = Hints(messages, {"tools": tools})


@FIX.around(upstream.completing)
def _complete(
    proceed: Proceed[Any], llama: Llama, /, echo: bool = False, logprobs: int | None = None
) -> Iterator[object]:
    if switcher := _switcher_of(llama):
        switcher.hints.wants_scores = bool(echo) and logprobs is not None
    yield from proceed()


@FIX.around(upstream.generating)
def _generate(
    proceed: Proceed[Any], llama: Llama, /, tokens: Sequence[int], reset: bool = True
) -> Iterator[object]:
    if switcher := _switcher_of(llama):
        hints = switcher.hints
        switcher.hints = Hints()
        if len(tokens) and reset and contents_of(llama).is_reproducible:
            _read_prompt(llama, switcher, pack(tokens), hints)
    yield from proceed()


def _read_prompt(llama: Llama, switcher: ContextSwitcher, prompt: bytes, hints: Hints) -> None:
    model = loaded_model_of(llama)
    if model.turns is None:
        model.turns = _learn_turns(llama)
    boundaries = model.turns.boundaries(prompt)
    system_end = model.turns.system_end(prompt, hints.messages, hints.template_options)
    switcher.read_prompt(llama, prompt, boundaries, system_end, model.free_bytes)
    if hints.wants_scores and switcher.scores_are_stale:
        start_over(llama)
        switcher.scores_are_stale = False


@FIX.before(upstream.evaluating)
def _eval(llama: Llama, /, tokens: Sequence[int]) -> None:
    switcher = loaded_model_of(llama).switcher
    if switcher and contents_of(llama).is_reproducible:
        switcher.use_weights(weights_of(llama).key)
        switcher.before_eval(llama, len(tokens))
