"""Adapts llama-cpp-python to the check of architectures, with a model of each kind of memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from fixserve_compat import Lab, Reply
from fixserve_compat.architectures.answers import ASKED, KEPT, Step, rounding, steps_by_text
from fixserve_compat.architectures.scenes import LONGEST_REPLY, Client
from fixserve_compat.architectures.subject import ColdRuns, Model, Recipe
from fixserve_compat.llama_cpp import memory_kinds, serving
from fixserve_compat.workloads.chats import Messages, text_only

# llama.cpp fixes Llama 4's chunk at 8,192 tokens, and the longest chat has to outgrow that.
_CHUNKED_SCALE = 80
# Otherwise, turns are long enough for llama-server to keep a checkpoint at each.
_SCALE = 4
# Quantised weights quantise the activations too. The bounds are of log-probabilities.
_LEAST_ROUNDING = 0.25
# Cold runs of SmolLM2 in Q8_0 differ by up to 0.63, and the rule allows three times such a gap.
_MOST_ROUNDING = 2.0
# On the CPU, GELU is looked up in a table of float16.
_GELU_ROUNDING = 0.005
SMALL_STEP = 7


def small_gguf(name: str) -> str:
    """Return the path of a model whose tokens are characters, or of an adapter for the dense one.

    `name` is a kind of memory, `adapter-0`, `adapter-1` or `activated-adapter`.
    """
    return str(serving.written("memory-kinds", memory_kinds) / f"{name}.gguf")


def recipes(lab: Lab) -> dict[str, Recipe]:
    def model(kind: str, _: Lab) -> list[Model]:
        scale = _CHUNKED_SCALE if kind == "chunked" else _SCALE
        return [Model(kind, small_gguf(kind), memory_kinds.KINDS[kind][0], scale)]

    return {kind: partial(model, kind) for kind in memory_kinds.KINDS}


def context_of(model: Model) -> int:
    return 128 * model.scale + 512


def body(messages: Messages, rivals: int = ASKED) -> dict[str, Any]:
    settings = {"temperature": 0, "repeat_penalty": 1.0, "logprobs": True, "top_logprobs": rivals}
    return {"messages": text_only(messages), **settings}


def _options(model: Model) -> dict[str, Any]:
    exact = {"n_gpu_layers": -1} if model.is_own else serving.OPTIONS
    return exact | {"n_ctx": context_of(model), "logits_all": True, "verbose": False}


@contextmanager
def serve(lab: Lab, model: Model, *flags: object) -> Iterator[Client]:
    options = serving.as_flags(_options(model))
    where = ("--host", "127.0.0.1", "--model", model.path)
    with lab.serve(*where, *options, *flags, ready="/docs", seconds=model.seconds) as server:
        yield Client(server, body, scale=model.scale)


def steps(reply: Reply) -> list[Step]:
    return steps_by_text(reply.logprobs)


def library_runs(path: str, chats: list[Messages], options: dict[str, Any]) -> list[list[Step]]:
    """Return the library's answers to the chats. This runs in the upstream's Python.

    Each chat gets an emptied context rather than a new model, as a load may take long.
    """
    from llama_cpp import Llama

    llama = Llama(path, **options)

    def run(chat: Messages) -> list[Step]:
        llama.reset()
        llama._ctx.kv_cache_clear()
        reply = llama.create_chat_completion(**body(chat, KEPT), max_tokens=LONGEST_REPLY)
        entries = reply["choices"][0]["logprobs"]["content"]
        return [
            step | {"logprobs": {token: float(x) for token, x in step["logprobs"].items()}}
            for step in steps_by_text(entries)
        ]

    return list(map(run, chats))


def with_rounding(
    model: Model, answers: list[list[Step]], in_small_steps: Callable[[int], list[list[Step]]]
) -> ColdRuns:
    """Return the answers with the error that rounding can cause in their logprobs.

    `in_small_steps` runs that many of the first chats again, with a small batch size.
    """
    if not model.is_own:
        return ColdRuns(answers, _GELU_ROUNDING if model.layout == "gemma3" else 0.0)
    pairs = zip(in_small_steps(4), answers, strict=False)
    return ColdRuns(answers, rounding(pairs, _LEAST_ROUNDING, _MOST_ROUNDING))


def cold_runs(lab: Lab, model: Model, chats: list[Messages]) -> ColdRuns:
    def run(count: int, **options: Any) -> Any:
        options |= _options(model)
        return lab.call(library_runs, model.path, chats[:count], options, seconds=None)

    return with_rounding(model, run(len(chats)), partial(run, n_batch=SMALL_STEP))
