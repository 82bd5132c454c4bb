"""Hybrid and sliding-window models resume from the nearest checkpoint."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

from fixserve import Fix, Wrap
from fixserve_patches.checkpoints.tokens import pack
from fixserve_patches.checkpoints.turns import Turns
from fixserve_patches.llama_cpp import graceful_decode
from fixserve_patches.llama_cpp.memory import Memory, start_over
from fixserve_patches.llama_cpp.rescuer import ID, Rescuer
from fixserve_patches.llama_cpp.upstream import LLAMA, Wrapped


def _rescuer_of(llama: Any) -> Rescuer | None:
    if "_fixserve_rescuer" not in vars(llama):
        memory = Memory.of(llama)
        # An image leaves no token that would tell it from another.
        sees_images = hasattr(llama.chat_handler, "clip_model_path")
        needed = (memory.recurrent or memory.window) and not sees_images
        llama._fixserve_rescuer = Rescuer(memory) if needed else None
    rescuer: Rescuer | None = llama._fixserve_rescuer
    return rescuer


def _turns_of(llama: Any) -> Turns:
    if "_fixserve_turns" not in vars(llama):
        model, template = llama._model, llama.metadata.get("tokenizer.chat_template", "")
        bos, eos = (
            model.token_get_text(token) if token != -1 else ""
            for token in (llama.token_bos(), llama.token_eos())
        )
        formats = import_module("llama_cpp.llama_chat_format")
        formatter = formats.Jinja2ChatFormatter(template=template, eos_token=eos, bos_token=bos)
        llama._fixserve_turns = Turns(
            lambda messages, **options: formatter(messages=messages, **options).prompt,
            lambda text: model.tokenize(text.encode(), False, True),
        )
    turns: Turns = llama._fixserve_turns
    return turns


def _chat(wrapped: Wrapped, llama: Any, /, messages: Any, *args: Any, **kwargs: Any) -> Any:
    # Only a hint for the next prompt, and checked against its tokens.
    llama._fixserve_chat = (messages, {"tools": kwargs.get("tools")})
    return wrapped(messages, *args, **kwargs)


def _complete(wrapped: Wrapped, llama: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    llama._fixserve_wants_scores = kwargs.get("echo") and kwargs.get("logprobs") is not None
    yield from wrapped(*args, **kwargs)


def _generate(wrapped: Wrapped, llama: Any, /, tokens: Any, *args: Any, **kwargs: Any) -> Any:
    messages, options = vars(llama).pop("_fixserve_chat", ((), {}))
    wants_scores = vars(llama).pop("_fixserve_wants_scores", False)
    rescuer = _rescuer_of(llama)
    if rescuer is not None and len(tokens) and kwargs.get("reset", True):
        tokens = [int(token) for token in tokens]
        turns, prompt = _turns_of(llama), pack(tokens)
        places = (turns.boundaries(prompt), turns.system_end(prompt, messages, options))
        rescuer.read_prompt(llama, tokens, *places)
        if wants_scores and rescuer.scores_are_stale:
            start_over(llama)
            rescuer.scores_are_stale = False
    yield from wrapped(tokens, *args, **kwargs)


def _eval(wrapped: Wrapped, llama: Any, /, tokens: Any) -> None:
    if (rescuer := vars(llama).get("_fixserve_rescuer")) is not None:
        rescuer.before_eval(llama, len(tokens))
    wrapped(tokens)


FIX = Fix(
    id=ID,
    symptom="Hybrid and sliding-window models read the whole prompt again on each turn.",
    remedy=(
        "Saves the state that cannot be trimmed at each turn boundary, within a byte budget, "
        "and resumes from the nearest checkpoint. A conversation that gives way to another is "
        "copied out and comes back."
    ),
    requires=(graceful_decode.ID,),
    wraps=(
        Wrap(f"{LLAMA}.create_chat_completion", _chat, parameters=("messages", "tools")),
        Wrap(f"{LLAMA}._create_completion", _complete, parameters=("logprobs", "echo")),
        Wrap(f"{LLAMA}.generate", _generate, parameters=("tokens", "reset")),
        Wrap(f"{LLAMA}.eval", _eval, parameters=("tokens",)),
    ),
)
