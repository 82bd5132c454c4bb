"""Cases with exceptions in the generation loop."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab, LiveServer, Reply
from fixserve_compat.mlx_lm.inside import faults
from fixserve_compat.mlx_lm.serving import PATHS, reply_when_cold, serve
from fixserve_compat.workloads.requests import (
    ONLY_WORDS,
    WORDS,
    require,
    same_answer,
    still_serves,
    words,
)

# This request gets four words and then the marker, so that the fault comes within its reply.
_LEAD_IN = list(WORDS)[:4]
CULPRIT: dict[str, Any] = {
    "prompt": "Go",
    "max_tokens": 9,
    "repetition_penalty": 100.0,
    "logit_bias": {str(t): 90 - 10 * rank for rank, t in enumerate([*_LEAD_IN, faults.MARKER])},
}
_NEIGHBOURS: list[dict[str, Any]] = [
    {"prompt": words(12), "max_tokens": 40, "stream": True},
    {"prompt": words(7, 3), "max_tokens": 40, "stream": True, "repetition_penalty": 1.05}
    | ONLY_WORDS,
]


def arm(lab: Lab) -> None:
    (lab.directory / faults.ARMED).touch()


def failed_with(claim: str, reply: Reply, code: str, *, streamed: bool) -> Check:
    """Check that a reply ends in an error with this code, as an event or with status 500."""
    holds = reply.has_openai_error and reply.error["code"] == code and not reply.broken
    in_place = reply.status == (200 if streamed else 500) and "error" in reply.events[-1]
    return Check(claim, holds and in_place, str(reply))


def among_neighbours(lab: Lab, server: LiveServer) -> tuple[Reply, list[Check]]:
    """Send the culprit while two streams run. Return its reply, and how they fared."""
    references = [require(server.post("/v1/completions", body)) for body in _NEIGHBOURS]
    arm(lab)
    started = [threading.Event() for _ in _NEIGHBOURS]
    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(server.post, "/v1/completions", body, event.set)
            for body, event in zip(_NEIGHBOURS, started, strict=True)
        ]
        for event in started:
            event.wait(server.timeout)
        reply = server.post("/v1/completions", CULPRIT | {"stream": True})
    if f"{faults.FIRED} in a batch of 3" not in lab.log():
        raise RuntimeError("the fault did not fire among the neighbours")
    return reply, [
        same_answer(f"neighbour {index} gets its text alone", future.result(), references[index])
        for index, future in enumerate(futures)
    ]


def one_request_raises(lab: Lab) -> Evidence:
    """The model raises whenever it reads one request's fifth token."""
    with serve(lab, prepare=(faults.inject, "exception")) as server:
        reply, neighbours = among_neighbours(lab, server)
        yield failed_with("its stream ends in an error", reply, "generation_failed", streamed=True)
        yield from neighbours
        for path, extra in PATHS.items():
            reply = server.post("/v1/completions", CULPRIT | extra)
            claim = f"unstreamed on the {path} path, it gets 500"
            yield failed_with(claim, reply, "generation_failed", streamed=False)
        yield from still_serves(server)
        yield Check.equal("/health says that all is well", server.get("/health").status, 200)


def resumes(lab: Lab, fault: str, **extra: Any) -> Iterator[Check]:
    """Let a fault fire once, and check that the reply is the one that it would have been."""
    body = CULPRIT | {"stream": True} | extra
    with serve(lab, prepare=(faults.inject, fault, True)) as server:
        reference = require(server.post("/v1/completions", body))
        arm(lab)
        reply = server.post("/v1/completions", body)
    if faults.FIRED not in lab.log():
        raise RuntimeError("the fault did not fire")
    yield same_answer("the reply has nothing repeated, lost or changed", reply, reference)


def passing_failure_in_a_batch(lab: Lab) -> Evidence:
    """The batch runs out of memory once."""
    with serve(lab, prepare=(faults.inject, "memory", True)) as server:
        reference = require(server.post("/v1/completions", CULPRIT))
        reply, neighbours = among_neighbours(lab, server)
        yield same_answer("the request that met it gets its text", reply, reference)
        yield from neighbours


def passing_failure_with_a_seed(lab: Lab) -> Evidence:
    """The single path raises once, in the middle of a sampled reply."""
    return resumes(lab, "exception", seed=7, temperature=0.8)


def out_of_memory_in_a_long_prompt(lab: Lab) -> Evidence:
    """Any step of over 64 tokens runs out of memory."""
    prompts = {path: f"{path} {words(200)}" for path in PATHS}
    references = {path: reply_when_cold(lab, "dense", prompt) for path, prompt in prompts.items()}
    with serve(lab, prepare=(faults.inject, "large steps")) as server:
        require(server.complete(words(20), max_tokens=1))
        arm(lab)
        for path, extra in PATHS.items():
            reply = server.complete(prompts[path], max_tokens=4, **ONLY_WORDS, **extra)
            yield same_answer(
                f"the {path} path gets there in smaller steps", reply, references[path]
            )
        reply = server.complete(words(20), max_tokens=1)
        yield Check.equal("cached prompts were evicted", reply.cached_tokens, 0)


def health_follows_the_model(lab: Lab) -> Evidence:
    """The model fails on everything for a while, then works again."""
    with serve(lab, prepare=(faults.inject, "everything")) as server:
        arm(lab)
        reply = server.complete("Hello", max_tokens=2)
        yield failed_with("a request gets 500", reply, "generation_failed", streamed=False)
        yield Check.equal("/health says so", server.get("/health").status, 503)
        (lab.directory / faults.ARMED).unlink()
        deadline = time.monotonic() + (10 if reply.has_openai_error else 0)
        status = server.get("/health").status
        while status != 200 and time.monotonic() < deadline:
            time.sleep(0.05)
            status = server.get("/health").status
        yield Check.equal("/health recovers by itself", status, 200)
        yield from still_serves(server)


CASES = [
    Case("mlx-lm.graceful-decode", run, injected=True)
    for run in (
        one_request_raises,
        passing_failure_in_a_batch,
        passing_failure_with_a_seed,
        out_of_memory_in_a_long_prompt,
        health_follows_the_model,
    )
]
