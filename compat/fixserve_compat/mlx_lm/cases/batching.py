"""Cases in which requests change their neighbours in a batch."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.mlx_lm.inside import faults
from fixserve_compat.mlx_lm.inside.driver import Host, alone, load, prefilled, some_tokens
from fixserve_compat.mlx_lm.models import tiny_model
from fixserve_compat.mlx_lm.serving import serve
from fixserve_compat.workloads.requests import ONLY_WORDS, matches_alone


def join_with_a_processor(folder: str, scene: str) -> list[list[int]]:
    model = load(folder)
    prompt = some_tokens(5)
    host = Host(model, prefill_step_size=16)

    def processor(tokens: Any, logits: Any) -> Any:
        return -logits

    if scene == "mid-prefill":
        host.insert(some_tokens(24), 20, logits_processors=[])  # both prompts end in one step
        host.step()
    elif scene == "after one finished":
        first = host.insert(some_tokens(5), 1, logits_processors=[])
        host.insert(some_tokens(5), 20, logits_processors=[])
        while first in host.open:
            host.step()
    else:
        host.insert(some_tokens(5), 20, logits_processors=None)
    uid = host.insert(list(prompt), 6, logits_processors=[processor])
    host.finish()
    return [host.output[uid], alone(model, prompt, 6, [processor])]


def _joins(lab: Lab, scene: str) -> Evidence:
    outcome = lab.attempt(join_with_a_processor, tiny_model(lab, "dense"), scene)
    yield matches_alone("its processor shapes all six tokens", outcome)


def processor_joins_a_prefill(lab: Lab) -> Evidence:
    """A request with a processor joins while a plain one is in the middle of its prompt."""
    return _joins(lab, "mid-prefill")


def processor_joins_after_a_finish(lab: Lab) -> Evidence:
    """Of two plain requests one finishes, then one with a processor joins."""
    return _joins(lab, "after one finished")


def processor_beside_none(lab: Lab) -> Evidence:
    """A host passes None for a row that has no processors."""
    return _joins(lab, "beside None")


def continue_together(folder: str, remainders: list[int]) -> list[list[list[int]]]:
    model = load(folder)
    host = Host(model)
    prompts = [some_tokens(80 + remainder, seed=remainder) for remainder in remainders]
    uids = [host.insert(p[80:], 6, caches=prefilled(model, p[:80])) for p in prompts]
    host.finish()
    return [[host.output[uid] for uid in uids], [alone(model, prompt, 6) for prompt in prompts]]


def short_remainders(lab: Lab) -> Evidence:
    """Two cached prompts of a sliding-window model start together, with 1 and 2 new tokens."""
    outcome = lab.attempt(continue_together, tiny_model(lab, "sliding"), [1, 2])
    yield matches_alone("each gets its answer alone", outcome)


def with_checkpoint(folder: str) -> list[list[int]]:
    model = load(folder)
    prompt = some_tokens(12)
    host = Host(model)
    uid = host.insert(list(prompt), 6, prompt_checkpoints=-4)
    host.finish()
    return [host.output[uid], alone(model, prompt, 6)]


def checkpoint_before_thinking(lab: Lab) -> Evidence:
    """A host asks for the checkpoint that the server wants when a prompt ends in a thinking tag."""
    outcome = lab.attempt(with_checkpoint, tiny_model(lab, "dense"))
    yield matches_alone("the checkpoint leaves the answer alone", outcome)


def top_logprobs_of_a_neighbour(lab: Lab) -> Evidence:
    """Requests for one alternative arrive while a request for three is running."""
    with serve(lab, prepare=(faults.inject, "none")) as server, ThreadPoolExecutor() as pool:
        (lab.directory / faults.ARMED).touch()
        long = pool.submit(server.complete, "Hello", max_tokens=15, top_logprobs=3, **ONLY_WORDS)
        while not long.done():
            server.complete("Hi", max_tokens=1, top_logprobs=1, **ONLY_WORDS)
    counts = {len(entry.get("top_logprobs", ())) for entry in long.result().logprobs}
    yield Check.equal("each of its tokens has three alternatives", counts, {3})


CASES = [
    Case("mlx-lm.sequence-settings", processor_joins_a_prefill),
    Case("mlx-lm.sequence-settings", processor_joins_after_a_finish),
    Case("mlx-lm.sequence-settings", processor_beside_none),
    Case("mlx-lm.prefill-alone", short_remainders),
    Case("mlx-lm.prefill-alone", checkpoint_before_thinking, versions=">=0.31,<0.31.2"),
    Case("mlx-lm.own-top-logprobs", top_logprobs_of_a_neighbour),
]
