"""Cases of chats that start together with one long system prompt, as sub-agents do."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from fixserve_compat import Case, Check, Evidence, Lab, Reply
from fixserve_compat.llama_server.serving import (
    GREEDY_WORDS,
    computed_so_far,
    serve,
)
from fixserve_compat.workloads.requests import require, same_answer, words

FIX = "llama-server.shared-prefix"
_PREFIX_WORDS = 3000
_SYSTEM = {"role": "system", "content": words(_PREFIX_WORDS)}
_CHATS = [[_SYSTEM, {"role": "user", "content": words(40, seed)}] for seed in (1, 2, 3)]
_BESIDE = [{"role": "user", "content": words(400, 4)}]


def _together(lab: Lab, kind: str) -> Evidence:
    with serve(lab, "--metrics", kind=kind, context=16384) as server:

        def ask(messages: object, **settings: object) -> Reply:
            return server.chat(messages, max_tokens=4, logprobs=True, **GREEDY_WORDS, **settings)

        require(ask(_BESIDE))
        before = computed_so_far(server)
        with ThreadPoolExecutor(len(_CHATS)) as pool:
            replies = list(pool.map(ask, _CHATS))
        computed = computed_so_far(server) - before
        yield Check("the prefix is read once", computed < 1.2 * _PREFIX_WORDS, f"{computed} tokens")
        told = sum(reply.usage["prompt_tokens"] - (reply.cached_tokens or 0) for reply in replies)
        yield Check("the usage tells that", abs(told - computed) <= 8, f"{told} of {computed}")
        again = ask(_BESIDE)
        yield Check("another chat keeps its cache", (again.cached_tokens or 0) > 300, str(again))
        yield _keeps_a_resumed_prefix(ask)
        for chat, reply in zip(_CHATS, replies, strict=True):
            cold = ask(chat, cache_prompt=False)
            yield same_answer("the answer is that of a cold run", reply, cold)


def _keeps_a_resumed_prefix(ask: Callable[..., Reply]) -> Check:
    """Start a chat with the system prompt of a conversation whose start the server has not seen."""
    system = {"role": "system", "content": words(900, 5)}
    question, other = ({"role": "user", "content": words(5, seed)} for seed in (6, 7))
    require(ask([system, question, {"role": "assistant", "content": "fig"}, question]))
    cached = require(ask([system, other])).cached_tokens or 0
    return Check("a new chat reuses what a resumed one has left", cached >= 900, f"{cached} tokens")


def sub_agents(lab: Lab) -> Evidence:
    """Three chats start together on a dense model."""
    return _together(lab, "dense")


def sub_agents_of_a_hybrid(lab: Lab) -> Evidence:
    """They do so on Qwen3.5's architecture."""
    return _together(lab, "deltanet")


CASES = [
    Case(FIX, sub_agents, versions=">=9222"),
    Case(FIX, sub_agents_of_a_hybrid, versions=">=1!1.0.0"),
]
