"""Answers that depend on the wrong thing: another adapter's cache, or an earlier seed."""

from functools import partial

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.llama_cpp.architectures import small_gguf
from fixserve_compat.llama_cpp.serving import serve
from fixserve_compat.workloads import require, unseeded_replies_differ, words


def disk_cache_of_another_adapter(lab: Lab) -> Evidence:
    """The server is started again in the same folder, with another adapter."""

    def answer(adapter: int, *flags: object) -> str:
        lora = ("--lora_path", small_gguf(f"adapter-{adapter}"))
        with serve(lab, *lora, *flags, model=small_gguf("dense")) as server:
            return require(server.complete(words(12), max_tokens=12, temperature=0)).text

    on_disk = ("--cache", True, "--cache_type", "disk")
    cold, _ = answer(1), answer(0, *on_disk)
    yield Check.equal("it gives its own adapter's answer", answer(1, *on_disk), cold)


def replies_without_a_seed(lab: Lab) -> Evidence:
    """Alone, together, and after a request with a seed."""
    with serve(lab, model=small_gguf("dense")) as server:
        ask = partial(server.complete, "Hi", max_tokens=24, temperature=1.0)
        yield from unseeded_replies_differ(ask)


CASES = [
    Case("llama-cpp.adapter-cache", disk_cache_of_another_adapter),
    Case("llama-cpp.fresh-randomness", replies_without_a_seed),
]
