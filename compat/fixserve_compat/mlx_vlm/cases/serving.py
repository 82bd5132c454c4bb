"""Cases in which requests to the server change or fail each other."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab, LiveServer, Reply
from fixserve_compat.mlx_lm.inside.faults import ARMED
from fixserve_compat.mlx_vlm import faults
from fixserve_compat.mlx_vlm.serving import ask, question, serve
from fixserve_compat.workloads.killing import PYTHON_KILLS, killed_under_load
from fixserve_compat.workloads.requests import APPLE, require, words


def beside(server: LiveServer, first: dict[str, Any], others: list[dict[str, Any]]) -> list[Reply]:
    """Send the others once the first has begun to stream, and return the replies of all."""
    events = count(1)
    begun = threading.Event()

    def on_event() -> None:
        if next(events) > 1:
            begun.set()

    with ThreadPoolExecutor(len(others) + 1) as pool:
        running = pool.submit(ask, server, first | {"stream": True}, on_event)
        running.add_done_callback(lambda _: begun.set())
        begun.wait(server.timeout)
        replies = list(pool.map(partial(ask, server), others))
        return [running.result(), *replies]


def mixed_requests(lab: Lab) -> Evidence:
    """Eight requests with their own images, lengths and sampling settings run together."""
    images = [[], ["square.png"], ["wide.jpg", "odd.png"], ["tall.png"]]
    bodies = [
        question(
            lab,
            words(1 + 6 * n, n),
            *images[n % 4],
            temperature=0.0 if n % 2 else 1 + n / 4,
            seed=n,
            max_tokens=12,
        )
        for n in range(8)
    ]
    bodies[0]["max_tokens"] = 60
    bodies[3]["logprobs"] = True
    bodies[5]["repetition_penalty"] = 1.3
    with serve(lab, prepare=(faults.inject, "none")) as server:
        alone = [require(ask(server, body)) for body in bodies]
        (lab.directory / ARMED).touch()
        together = beside(server, bodies[0], bodies[1:])
    for number, (reply, right) in enumerate(zip(together, alone, strict=True)):
        scores = zip(reply.logprobs, right.logprobs, strict=False)
        close = all(abs(ours["logprob"] - own["logprob"]) < 1e-3 for ours, own in scores)
        holds = reply.ok and reply.text.strip() == right.text.strip() and close
        yield Check(f"request {number} gets its answer alone", holds, f"{reply}, alone {right}")
    sizes = list(map(int, re.findall(rf"{faults.BATCH_OF} ([0-9]);", lab.log())))
    yield Check("requests of unlike settings share a step", max(sizes) > 2, f"at most {max(sizes)}")


def requests_in_turn(lab: Lab) -> Evidence:
    """A server that has no batch gets a greedy request beside a sampled one."""
    greedy = question(lab, words(4))
    sampled = question(lab, "Hi", temperature=2, max_tokens=30)
    with serve(lab) as server:
        right = require(ask(server, greedy)).text
        yield Check.equal("it stays greedy", beside(server, sampled, [greedy])[1].text, right)


def _one_fails(lab: Lab, fault: str, once: bool) -> Evidence:
    neighbour = question(lab, words(5), "square.png", max_tokens=40)
    # Its second token is the one that sets the fault off.
    culprit = question(lab, "Hi", logit_bias={"29106": 99})
    with serve(lab, prepare=(faults.inject, fault, once)) as server:
        right = [require(ask(server, body)).text.strip() for body in (neighbour, culprit)]
        (lab.directory / ARMED).touch()
        replies = beside(server, neighbour, [culprit])
        holds = replies[0].ok and replies[0].text.strip() == right[0]
        yield Check("the neighbour gets its answer alone", holds, str(replies[0]))
        if once:
            yield Check("it is recomputed", replies[1].text.strip() == right[1], str(replies[1]))
        else:
            yield Check("it gets an error", (replies[1].status or 0) >= 500, str(replies[1]))
        yield Check("the next request is served", ask(server, neighbour | {"max_tokens": 2}).ok)


def one_request_raises(lab: Lab) -> Evidence:
    """The model raises on a token of one request, while another streams."""
    return _one_fails(lab, "exception", False)


def out_of_memory_once(lab: Lab) -> Evidence:
    """One step runs out of memory."""
    return _one_fails(lab, "memory", True)


def nan_logits(lab: Lab) -> Evidence:
    """One request's logits are NaN."""
    return _one_fails(lab, "nan", False)


def penalties_on_a_cache_hit(lab: Lab) -> Evidence:
    """With automatic prefix caching, the same request comes twice. A penalty bars " apple"."""
    body = question(
        lab,
        "apple apple " + words(1, 4) + " fig" * 60,
        max_tokens=1,
        logit_bias={str(APPLE): 12},
        presence_penalty=20,
        presence_context_size=200,
    )
    variables = {"APC_ENABLED": "1", "APC_DISK_ENABLED": "0", "XDG_CACHE_HOME": str(lab.directory)}
    with serve(lab, variables=variables) as server:
        for turn in ("cold", "cached"):
            reply = ask(server, body)
            yield Check(
                f"{turn}: it is barred",
                reply.ok and "apple" not in reply.text,
                f"{reply} {reply.cached_tokens}",
            )


def killed_while_serving(lab: Lab) -> Evidence:
    """SIGKILL comes at random moments, while clients stream and wait for whole replies."""
    with serve(lab, gateway=True) as server:
        bodies = [question(lab, words(5, n), stream=n < 2) for n in range(3)]
        yield from killed_under_load(
            server, [partial(ask, server, b) for b in bodies], PYTHON_KILLS, resumes=False
        )


CASES = [
    Case("mlx-vlm.shared-batch", mixed_requests, versions=">=0.5"),
    Case("mlx-vlm.shared-batch", requests_in_turn, versions="<0.5"),
    Case("mlx-vlm.graceful-decode", one_request_raises, versions=">=0.5", injected=True),
    Case("mlx-vlm.graceful-decode", out_of_memory_once, injected=True),
    Case("mlx-vlm.token-int32", nan_logits, injected=True),
    Case("mlx-vlm.token-buffer-seed", penalties_on_a_cache_hit, versions=">=0.5"),
    Case("mlx-vlm.supervision", killed_while_serving, injected=True),
]
