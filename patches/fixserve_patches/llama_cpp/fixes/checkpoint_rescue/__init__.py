"""Hybrid and sliding-window models read the whole prompt again on each turn.

Saves the state that cannot be trimmed at each turn boundary, within a byte budget, and resumes from
the nearest checkpoint. A conversation that gives way to another is copied out and comes back.
"""

from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

from fixserve import ModuleFix, Proceed, attached
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.contents import CONTENTS, Contents
from fixserve_patches.llama_cpp.adapter.memory import Memory, start_over
from fixserve_patches.llama_cpp.adapter.upstream import Llama, model_of
from fixserve_patches.llama_cpp.adapter.weights import Weights
from fixserve_patches.llama_cpp.fixes.checkpoint_rescue.context_switcher import ContextSwitcher
from fixserve_patches.shared.checkpoints.tokens import pack
from fixserve_patches.shared.checkpoints.turns import Message, Turns

FIX = ModuleFix(__name__, requires=("llama-cpp.graceful-decode",), seams=(*CONTENTS, model_of))


def _switcher_of(llama: Llama) -> ContextSwitcher | None:
    def make() -> ContextSwitcher | None:
        memory = Memory.of(llama)
        needed = memory.needs_checkpoints and not upstream.sees_images(llama)
        return ContextSwitcher(memory, Weights.of(llama).key) if needed else None

    if switcher := attached(llama, "switcher", make):
        switcher.use_weights(Weights.of(llama).key)
    return switcher


def _turns_of(llama: Llama) -> Turns:
    model, template = model_of(llama), llama.metadata.get("tokenizer.chat_template", "")
    special = (llama.token_bos(), llama.token_eos())
    bos, eos = (model.token_get_text(token) if token != -1 else "" for token in special)
    formats = import_module("llama_cpp.llama_chat_format")
    formatter = formats.Jinja2ChatFormatter(template=template, eos_token=eos, bos_token=bos)
    return Turns(
        lambda messages, **options: formatter(messages=messages, **options).prompt,
        lambda text: model.tokenize(text.encode(), False, True),
    )


@FIX.before(upstream.chatting)
def _chat(llama: Llama, /, messages: list[Message], tools: object = None) -> None:
    if switcher := _switcher_of(llama):
        switcher.chat = (messages, {"tools": tools})


@FIX.around(upstream.completing)
def _complete(proceed: Proceed[Any], llama: Llama, /, **options: object) -> Iterator[object]:
    if switcher := _switcher_of(llama):
        switcher.wants_scores = bool(options.get("echo")) and options.get("logprobs") is not None
    yield from proceed()


@FIX.around(upstream.generating)
def _generate(
    proceed: Proceed[Any], llama: Llama, /, tokens: Sequence[int], reset: bool = True
) -> Iterator[object]:
    if switcher := _switcher_of(llama):
        chat, wants_scores = switcher.chat, switcher.wants_scores
        switcher.chat, switcher.wants_scores = ((), {}), False
        if len(tokens) and reset and Contents.of(llama).is_reproducible:
            tokens = [*map(int, tokens)]
            turns, prompt = attached(llama, "turns", lambda: _turns_of(llama)), pack(tokens)
            places = (turns.boundaries(prompt), turns.system_end(prompt, *chat))
            switcher.read_prompt(llama, tokens, *places)
            if wants_scores and switcher.scores_are_stale:
                start_over(llama)
                switcher.scores_are_stale = False
    yield from proceed(tokens=tokens)


@FIX.before(upstream.evaluating)
def _eval(llama: Llama, /, tokens: Sequence[int]) -> None:
    switcher = getattr(llama, "fixserve_switcher", None)
    if switcher and Contents.of(llama).is_reproducible:
        switcher.use_weights(Weights.of(llama).key)
        switcher.before_eval(llama, len(tokens))
