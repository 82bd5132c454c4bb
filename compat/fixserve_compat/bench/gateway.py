"""What the gateway costs in front of the two servers that run llama.cpp."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

from fixserve_compat import LiveServer
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.bench.turns import add_speeds
from fixserve_compat.harness.memory import cpu_seconds
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.llama_cpp.serving import smollm_gguf
from fixserve_compat.llama_server.serving import serve
from fixserve_compat.workloads.killing import child_of
from fixserve_compat.workloads.requests import require, words

# The newest build with a release's optimisation. The one from source is compiled in haste.
BUILD = "9222"
CLIENTS = (1, 4)
_TOKENS = 64
_REQUESTS_PER_PAIR = 25
_MOST_MEGABYTES = 100


def throughput(testbed: Testbed, clients: int, pairs: int) -> list[Comparison]:
    speed = Comparison(f"gateway-throughput-{clients}", "tokens/s", "ratio at least", 0.99)
    memory = Comparison(f"gateway-memory-{clients}", "MB", "difference at most", _MOST_MEGABYTES)
    flags = ("-m", smollm_gguf(), "-c", 4096)
    with testbed.unpatched() as bare, testbed.patched() as fixed:
        starts = [partial(lab.serve, *flags) for lab in (bare, fixed)]
        add_speeds(speed, pairs, starts, partial(_load, clients), _TOKENS)
        with starts[1]() as server:
            assert server.process is not None
            _load(clients, _TOKENS, server)
            memory.add(0, psutil.Process(server.process.pid).memory_info().rss / 1e6)
    return [speed, memory]


def llama_cpp_throughput(testbed: Testbed, pairs: int) -> list[Comparison]:
    """That server answers one request at a time."""
    result = Comparison("throughput-llama-cpp", "tokens/s", "ratio at least", 0.99)
    flags = ("--host", "127.0.0.1", "--model", smollm_gguf(), "--verbose", False)
    with testbed.unpatched() as bare, testbed.patched() as fixed:
        starts = [partial(lab.serve, *flags, ready="/docs", fresh=True) for lab in (bare, fixed)]
        add_speeds(result, pairs, starts, partial(_load, 1), _TOKENS)
    return [result]


def token_cost(testbed: Testbed, pairs: int) -> list[Comparison]:
    """The gateway's time on a core for a long stream, less that for a short one."""
    result = Comparison("gateway-cpu-per-token", "ms", "difference at most", 0.08)
    with testbed.patched() as lab, lab.serve("-m", smollm_gguf(), "-c", 4096) as server:
        _load(1, 2, server)
        for _ in range(pairs):
            short, long = (_own_seconds(server, partial(_load, 1, n)) for n in (2, 2 + _TOKENS))
            result.add(0, 1000 * (long - short) / _TOKENS)
    return [result]


def _own_seconds(server: LiveServer, load: Callable[[LiveServer], object]) -> float:
    before = cpu_seconds(server, with_children=False)
    load(server)
    time.sleep(0.02)  # for what it does once a reply has gone
    return cpu_seconds(server, with_children=False) - before


def _load(clients: int, tokens: int, server: LiveServer) -> int:
    # The bias bars an early end.
    body = {"max_tokens": tokens, "temperature": 0, "logit_bias": {"0": -100, "2": -100}}

    def client(index: int) -> None:
        messages = [{"role": "user", "content": f"Tell a story of {words(3, index)}."}]
        reply = require(server.chat(messages, stream=True, **body))
        if reply.choices[-1]["finish_reason"] != "length":
            raise RuntimeError(f"a reply ended early: {reply}")

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))
    return clients * tokens


def latency(testbed: Testbed, pairs: int) -> list[Comparison]:
    chat = {"messages": [{"role": "user", "content": words(200)}], "max_tokens": 1}
    requests = {"health": ("/health", None), "chat": ("/v1/chat/completions", chat)}
    results = []
    with testbed.patched() as lab, serve(lab) as second:
        # Its own child, because two processes of one program differ by more than the gateway adds.
        first = child_of(second)
        for name, request in requests.items():
            result = Comparison(f"gateway-latency-{name}", "ms", "difference at most", 2)
            sides = (partial(_milliseconds, server, *request) for server in (first, second))
            result.add_pairs(pairs * _REQUESTS_PER_PAIR, *sides)
            results.append(result)
    return results


def _milliseconds(server: LiveServer, path: str, body: object) -> float:
    connection = server.connection()
    data = None if body is None else json.dumps(body).encode()
    start = time.perf_counter()
    connection.request("POST" if data else "GET", path, data, server.headers)
    response = connection.getresponse()
    response.read()
    elapsed = time.perf_counter() - start
    connection.close()
    if response.status != 200:
        raise RuntimeError(f"{path} answered {response.status}")
    return elapsed * 1000
