"""Cases of chats that start together on mlx-vlm with one long prefix, as sub-agents do."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from fixserve_compat import Case, Check, Evidence, Lab, Reply
from fixserve_compat.agents.helper import helper
from fixserve_compat.agents.scripted import model_in
from fixserve_compat.harness import passes
from fixserve_compat.mlx_vlm.serving import ask, question, serve
from fixserve_compat.workloads.requests import same_answer, words

FIX = "mlx-vlm.shared-prefix"
_PREFIX_WORDS = 700
_TEXTS = [f"{words(_PREFIX_WORDS)} {word} {words(20)}" for word in ("one", "two", "three")]
_WITH_A_CACHE = {"APC_ENABLED": "1", "APC_DISK_ENABLED": "0"}
_SECONDS_A_TOKEN = 0.001
_ARRIVAL_SECONDS = 0.2
# A dense model's prompts are cached in blocks of this many tokens.
_BLOCK = 16


def _read_once(send: Callable[[str], Reply], replies: list[Reply]) -> Check:
    """Send the chats while another prompt is being read, so that they all wait for one batch."""
    with ThreadPoolExecutor(len(_TEXTS) + 1) as pool:
        pool.submit(send, words(800, 4))
        time.sleep(_ARRIVAL_SECONDS)
        replies += pool.map(send, _TEXTS)
    cached = sorted(reply.cached_tokens or 0 for reply in replies)
    is_shared = cached[1] >= _PREFIX_WORDS - _BLOCK
    return Check("the prefix is read once", is_shared, f"{cached} were cached")


def twins_with_a_window(lab: Lab) -> Evidence:
    """Three chats start together on a sliding-window model, which is made slow."""
    prepare = (passes.inject, "mlx_vlm.models.gemma4.language:LanguageModel", 0, _SECONDS_A_TOKEN)
    replies: list[Reply] = []
    with serve(lab, prepare=prepare, variables=_WITH_A_CACHE) as server:
        yield _read_once(lambda text: ask(server, question(lab, text, logprobs=True)), replies)
    with serve(lab) as server:
        for text, reply in zip(_TEXTS, replies, strict=True):
            cold = ask(server, question(lab, text, logprobs=True))
            yield same_answer("the answer is that of a cold run", reply, cold)


def dense_twins(lab: Lab) -> Evidence:
    """They do so on a dense model, which is cached in blocks."""
    model = model_in(lab, helper())
    prepare = (passes.inject, "mlx_vlm.models.llama.language:LanguageModel", 0, _SECONDS_A_TOKEN)
    with serve(lab, model=model, prepare=prepare, variables=_WITH_A_CACHE) as server:

        def send(text: str) -> Reply:
            return server.chat([{"role": "user", "content": text}], model=model, max_tokens=2)

        yield _read_once(send, [])


CASES = [
    Case(FIX, twins_with_a_window, injected=True, versions=">=0.8.6"),
    Case(FIX, dense_twins, injected=True, versions=">=0.8.6"),
]
