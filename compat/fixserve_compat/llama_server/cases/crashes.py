"""Cases in which the process dies or hangs."""

import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab, LiveServer, Reply
from fixserve_compat.llama_server.serving import GREEDY_WORDS, is_whole, said, serve
from fixserve_compat.workloads.killing import killed_under_load, restarts, server_pid
from fixserve_compat.workloads.requests import words

FIX = "llama-server.supervision"
CHAT = {"messages": [{"role": "user", "content": words(8)}]}
# Between them, they need each way of resuming in each API.
STREAMS: list[tuple[str, dict[str, Any]]] = [
    ("/completion", {"prompt": words(8), "n_predict": 30, "temperature": 0}),
    (
        "/v1/completions",
        {"prompt": "Hi", "max_tokens": 30, "grammar": "root ::= [a-c]+", "seed": 1},
    ),
    ("/v1/chat/completions", {**CHAT, "max_tokens": 30, "temperature": 0}),
    ("/v1/chat/completions", {**CHAT, "max_tokens": 30, "temperature": 1, "seed": 7}),
    ("/v1/messages", {**CHAT, "max_tokens": 30, "temperature": 0}),
    ("/v1/responses", {"input": words(8), "max_output_tokens": 30, "temperature": 0}),
]
# A build without LLGuidance aborts on it.
KILLER = {"prompt": "Hi", "grammar": "%llguidance {}", "max_tokens": 2}


def stream_outcome(reply: Reply) -> object:
    """Return a stream's text, and the counts by which it is one unbroken stream."""
    dump = str(reply.events)
    ids = set(re.findall(r"'(?:id|item_id)': '([^']+)'", dump))
    token_counts = re.findall(
        r"'(?:prompt_tokens|completion_tokens|output_tokens|tokens_predicted)': (\d+)", dump
    )
    # A long wait for a restart adds these signs of life, in Responses and in Messages.
    signs_of_life = dump.count("'response.in_progress'") + dump.count("'type': 'ping'")
    event_count = len(reply.events) - signs_of_life
    last_text = re.findall(r"'text': '(.*?)'", dump)[-1:]
    return said(reply), event_count, len(ids), token_counts[-2:], last_text


def killed_at_random_moments(lab: Lab) -> Evidence:
    """SIGKILL comes at 100 random moments, while six clients stream in every API."""
    with serve(lab, "--no-warmup", "-np", 6, "-kvu") as server:
        requests = [partial(server.post, route, body | {"stream": True}) for route, body in STREAMS]
        yield from killed_under_load(server, requests, 100, resumes=True, outcome=stream_outcome)


def _long_stream(server: LiveServer, on_event: Any = None) -> Reply:
    body = {"prompt": "Hi", "max_tokens": 150, "stream": True, **GREEDY_WORDS}
    return server.post("/v1/completions", body, on_event)


def hang(lab: Lab) -> Evidence:
    """The process freezes in the middle of a stream."""
    # Signs of life would keep the client waiting for a server that stays frozen.
    variables = {"FIXSERVE_STALL_SECONDS": "1", **lab.without("llama-server.keep-alive")}
    with serve(lab, variables=variables) as server:
        right = _long_stream(server)
        pid = server_pid(server)
        once = threading.Lock()
        server.timeout = 10

        def freeze() -> None:
            if once.acquire(blocking=False):
                os.kill(pid, signal.SIGSTOP)

        reply = _long_stream(server, freeze)
        yield Check(
            "the stream ends as it would have", reply.ok and reply.text == right.text, str(reply)
        )


def request_that_aborts_the_server(lab: Lab) -> Evidence:
    """One request aborts the process each time, while two others stream."""
    unguarded = lab.without("llama-server.grammar-guard")  # it would refuse that request
    with serve(lab, variables=unguarded) as server, ThreadPoolExecutor() as pool:
        right = _long_stream(server)
        begun = threading.Event()
        neighbours = [pool.submit(_long_stream, server, begun.set) for _ in range(2)]
        begun.wait(server.timeout)
        reply = server.post("/v1/completions", KILLER)
        yield Check("it gets 400", reply.status == 400, str(reply))
        for neighbour in (future.result() for future in neighbours):
            holds = is_whole(neighbour) and neighbour.text == right.text
            yield Check("its neighbour gets its whole reply", holds, str(neighbour))
        server.complete("Hi", max_tokens=1)  # the refusal may come before the last restart
        before = restarts(server)
        again = server.post("/v1/completions", KILLER)
        yield Check("it is refused from then on", again.status == 400, str(again))
        yield Check.equal("restarts for that", restarts(server) - before, 0)


CASES = [
    Case(FIX, killed_at_random_moments, injected=True),
    Case(FIX, hang, injected=True),
    Case(FIX, request_that_aborts_the_server),
]
