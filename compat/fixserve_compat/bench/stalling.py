"""Times a one-token request beside a client that could hold up the others."""

import json
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from fixserve_compat import Lab, LiveServer
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.llama_server.serving import GREEDY_WORDS, serve
from fixserve_compat.workloads.requests import require, words

# Each yields a function that says whether it is still at its worst.
Nuisance = Callable[[LiveServer], AbstractContextManager[Callable[[], bool]]]

CONTEXT = 8192
ENDLESS = {"prompt": "Hi", "ignore_eos": True, **GREEDY_WORDS}
OPEN_BRACKETS = "[" * 20_000
_SHORTEST_SECONDS = 0.5
# A request that gets no answer counts as this long.
_LONGEST_SECONDS = 5
_ALLOWANCE_MS = 50


def begin(
    server: LiveServer, body: Any, *, missing: int = 0, headers: str = "", path: str = "/completion"
) -> socket.socket:
    """Send a request, less some bytes, and leave its reply unread."""
    data = json.dumps(body).encode()
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", server.port))
    length = f"Content-Length: {len(data) + missing}"
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}{length}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection


@contextmanager
def _beside_a_stream(body: dict[str, Any], server: LiveServer) -> Iterator[Callable[[], bool]]:
    with begin(server, ENDLESS | {"stream": True}) as stream:
        stream.recv(1)
        with begin(server, ENDLESS | {"stream": True} | body):
            yield lambda: False


@contextmanager
def _unread_reply(server: LiveServer) -> Iterator[Callable[[], bool]]:
    """Leave a reply of 11 MB unread. Its prompt fills the whole KV cache."""
    body = {"prompt": words(CONTEXT - 150), "n_predict": 140, "n_probs": 1000}
    with begin(server, ENDLESS | body) as connection:
        connection.recv(1, socket.MSG_PEEK)
        yield lambda: False


@contextmanager
def _half_sent_bodies(server: LiveServer) -> Iterator[Callable[[], bool]]:
    with ExitStack() as stack:
        for _ in range(256):
            stack.enter_context(begin(server, {}, missing=99))
        yield lambda: False


@contextmanager
def _while_sending(
    bodies: Callable[[], list[dict[str, Any]]], server: LiveServer
) -> Iterator[Callable[[], bool]]:
    encoded = [json.dumps(ENDLESS | {"n_predict": 1} | body).encode() for body in bodies()]
    with ThreadPoolExecutor(len(encoded)) as pool:
        sent = [pool.submit(server.post, "/completion", data) for data in encoded]
        yield lambda: not all(request.done() for request in sent)


NUISANCES: dict[str, Nuisance] = {
    "two-choices": partial(_beside_a_stream, {"n": 2}),
    "two-prompts": partial(_beside_a_stream, {"prompt": ["Hi", "Ho"]}),
    "unread-reply": _unread_reply,
    "pattern": partial(
        _while_sending,
        lambda: [{"json_schema": {"type": "string", "pattern": f"^{OPEN_BRACKETS}$"}}],
    ),
    "grammar": partial(_while_sending, lambda: [{"grammar": f"root ::= {OPEN_BRACKETS}"}]),
    "half-sent-bodies": _half_sent_bodies,
    "large-body": partial(_while_sending, lambda: [{"user": "x" * (99 * 2**20)}]),
    "three-replies": partial(_while_sending, lambda: [{"n_predict": 1100}] * 3),
}


def measure(testbed: Testbed, name: str, pairs: int) -> list[Comparison]:
    """Send requests one after the other beside a nuisance. The slowest of them is a sample."""
    result = Comparison(f"beside-{name}", "ms", "excess over twice at most", _ALLOWANCE_MS)
    with testbed.unpatched() as bare, testbed.patched() as fixed:
        result.add_pairs(pairs, *(partial(_slowest, lab, NUISANCES[name]) for lab in (bare, fixed)))
    return [result]


def _slowest(lab: Lab, nuisance: Nuisance) -> float:
    with serve(lab, context=CONTEXT) as server:
        prober = LiveServer.at(server.url, _LONGEST_SECONDS)

        def milliseconds() -> float:
            start = time.perf_counter()
            reply = prober.complete("Ho", max_tokens=1, **GREEDY_WORDS)
            if "timed out" not in str(reply.broken):
                require(reply)
            return (time.perf_counter() - start) * 1000

        milliseconds()
        with nuisance(server) as goes_on:
            times = [milliseconds()]
            until = time.monotonic() + _SHORTEST_SECONDS
            while goes_on() or time.monotonic() < until:
                time.sleep(0.02)
                times.append(milliseconds())
    return max(times)
