"""Cases in which a request waits for passes of the model that it could do without."""

from concurrent.futures import ThreadPoolExecutor

from fixserve_compat import Case, Check, Evidence, Lab, Reply
from fixserve_compat.harness import passes
from fixserve_compat.mlx_lm.serving import reply_when_cold, serve
from fixserve_compat.workloads import fairness
from fixserve_compat.workloads.requests import ONLY_WORDS, same_answer, words

_HYBRID = "mlx_lm.models.qwen3_next:Model"
_WITH_STAGES = ">=0.31.2"
_PREFIX_WORDS = 700


def prompt_beside_a_stream(lab: Lab) -> Evidence:
    """A prompt arrives while a reply is streamed. Each token is made to take 2 ms to read."""
    prepare = (passes.inject, passes.DENSE, fairness.SECONDS_A_PASS, fairness.SECONDS_A_TOKEN)
    with serve(lab, prepare=prepare) as server:
        yield from fairness.prompt_beside_a_stream(lab, server, "default_model")


def twins(lab: Lab) -> Evidence:
    """Three requests with one prefix start together on a hybrid model, which is made slow."""
    prompts = [f"{words(_PREFIX_WORDS)} {word} {words(20)}" for word in ("one", "two", "three")]
    prepare = (passes.inject, _HYBRID, 0, fairness.SECONDS_A_TOKEN)
    with serve(lab, "--prefill-step-size", 128, kind="hybrid", prepare=prepare) as server:

        def complete(prompt: str) -> Reply:
            return server.complete(prompt, max_tokens=4, **ONLY_WORDS)

        with ThreadPoolExecutor(len(prompts)) as pool:
            replies = list(pool.map(complete, prompts))
    cached = sorted(reply.cached_tokens or 0 for reply in replies)
    yield Check("the prefix is read once", cached[1] >= _PREFIX_WORDS, f"{cached} were cached")
    cold = reply_when_cold(lab, "hybrid", prompts[-1])
    yield same_answer("the answer is that of a cold run", replies[-1], cold)


CASES = [
    Case("mlx-lm.fair-prefill", prompt_beside_a_stream, injected=True, versions=_WITH_STAGES),
    Case("mlx-lm.shared-prefix", twins, injected=True, versions=_WITH_STAGES),
]
