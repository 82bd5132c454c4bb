"""Cases in which a server's requests and caches would take more memory than it may."""

from concurrent.futures import ThreadPoolExecutor

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.agents.cases.common import on_each
from fixserve_compat.storage.serving import cold_replies, model_of, serve
from fixserve_compat.workloads.chats import Messages
from fixserve_compat.workloads.requests import refused, require, same_answer, words

# The tiny dense model's weights take 26 MB of it, and a token 2 kB of KV cache.
_TIGHT = {"FIXSERVE_MEMORY_BYTES": "34MB"}


def _question(name: object, size: int) -> Messages:
    return [
        {"role": "system", "content": f"{name} {words(size)}"},
        {"role": "user", "content": "?"},
    ]


def prompt_beyond_the_budget(lab: Lab) -> Evidence:
    """A prompt's KV cache is more than the weights leave. Then come four that fit only in turn."""
    model = model_of(lab, "dense")
    chats = [_question(n, 500) for n in range(4)]
    cold = cold_replies(lab, model, chats)
    with serve(lab, model, context=4608, variables=_TIGHT) as served:
        for stream in (False, True):
            reply = served.ask(_question("A", 4200), stream=stream, logprobs=False)
            check = refused(f"stream={stream}: it gets 400", reply, "messages")
            yield check
            if not check.holds:
                return
            yield Check("with the numbers", "budget is 34" in str(reply.error), str(reply))
        with ThreadPoolExecutor(len(chats)) as pool:
            for reply, right in zip(pool.map(served.ask, chats), cold, strict=True):
                yield same_answer("one that fits has its text", reply, right)


def cache_bytes_on_the_single_path(lab: Lab) -> Evidence:
    """Six caches of 1.5 MB each meet --prompt-cache-bytes 3MB. A seed takes the single path."""
    flags = ("--prompt-cache-bytes", "3MB")
    no_disk = {"FIXSERVE_DISK_CACHE_BYTES": "0"}
    with serve(lab, model_of(lab, "dense"), *flags, variables=no_disk) as served:
        for name in range(6):
            require(served.ask(_question(name, 600), seed=1))
        last = served.turn(_question(5, 600), seed=1).computed
        first = served.turn(_question(0, 600), seed=1).computed
    yield Check("the oldest has gone", first > 500, f"computed {first}")
    yield Check("the latest is kept", last < 32, f"computed {last}")


CASES: list[Case] = [
    *on_each("memory-budget", prompt_beyond_the_budget, ("mlx-lm", "mlx-vlm", "llama-cpp")),
    Case("mlx-lm.memory-budget", cache_bytes_on_the_single_path, versions=">=0.31"),
]
