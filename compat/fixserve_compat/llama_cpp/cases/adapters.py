"""Cases in which an answer depends on another adapter's cache, or on an earlier seed."""

from functools import partial
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.llama_cpp import inside
from fixserve_compat.llama_cpp.architectures import small_gguf
from fixserve_compat.llama_cpp.serving import load, serve
from fixserve_compat.workloads.requests import (
    matches_alone,
    require,
    unseeded_replies_differ,
    words,
)


def disk_cache_of_another_adapter(lab: Lab) -> Evidence:
    """The server is started again in the same folder, with another adapter."""

    def answer(adapter: int, *flags: object) -> str:
        lora = ("--lora_path", small_gguf(f"adapter-{adapter}"))
        with serve(lab, *lora, *flags, model=small_gguf("dense")) as server:
            return require(server.complete(words(12), max_tokens=12, temperature=0)).text

    on_disk = ("--cache", True, "--cache_type", "disk")
    cold = answer(1)
    answer(0, *on_disk)
    yield Check.equal("it gives its own adapter's answer", answer(1, *on_disk), cold)


def disk_cache_without_marks(lab: Lab) -> Evidence:
    """The state on disk was saved without fixserve, under an adapter."""

    def answer(*flags: object, **options: Any) -> str:
        with serve(lab, *flags, model=small_gguf("dense"), **options) as server:
            return require(server.complete(words(12), max_tokens=12, temperature=0)).text

    on_disk = ("--cache", True, "--cache_type", "disk")
    cold = answer()
    answer("--lora_path", small_gguf("adapter-0"), *on_disk, variables={"FIXSERVE_DISABLE": "*"})
    yield Check.equal("the base model gives its own answer", answer(*on_disk), cold)


def answers_as_the_scale_changes(model: str, adapter: str) -> list[list[list[int]]]:
    """Return the answers at each scale, and those of a model that is loaded with that scale."""
    import llama_cpp

    llama = load(model)
    llama.cache = llama_cpp.LlamaRAMCache()
    handle = llama_cpp.llama_adapter_lora_init(llama.model, adapter.encode())
    prompt = llama.tokenize(words(30).encode())
    answers = []
    expected = []
    for scale in (1.0, 0.0, 2.0, 1.0):
        llama_cpp.llama_set_adapter_lora(llama.ctx, handle, scale)
        llama.create_completion(prompt, max_tokens=2, temperature=0)
        answers.append(inside.greedy(llama, prompt))
        expected.append(inside.cold(load(model, lora_path=adapter, lora_scale=scale), prompt))
    return [answers, expected]


def scale_set_by_a_program(lab: Lab) -> Evidence:
    """A program with a cache sets an adapter through the low-level API, at several scales."""
    outcome = lab.attempt(
        answers_as_the_scale_changes, small_gguf("dense"), small_gguf("adapter-0")
    )
    yield matches_alone("each answer is that of its own scale", outcome)


def replies_without_a_seed(lab: Lab) -> Evidence:
    """Requests without a seed come alone, together, and after a request with a seed."""
    with serve(lab, model=small_gguf("dense")) as server:
        ask = partial(server.complete, "Hi", max_tokens=24, temperature=1.0)
        yield from unseeded_replies_differ(ask)


CASES = [
    Case("llama-cpp.adapter-cache", disk_cache_of_another_adapter),
    Case("llama-cpp.adapter-cache", disk_cache_without_marks),
    Case("llama-cpp.adapter-cache", scale_set_by_a_program),
    Case("llama-cpp.fresh-randomness", replies_without_a_seed),
]
