"""Measures what the gateway costs in front of the two servers that run llama.cpp."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import psutil

from fixserve_compat import LiveServer
from fixserve_compat.bench import smollm3
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.bench.load import require_full_length
from fixserve_compat.bench.turns import add_speeds
from fixserve_compat.harness.memory import cpu_seconds
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.llama_cpp.serving import smollm_gguf, written
from fixserve_compat.llama_server.serving import serve
from fixserve_compat.workloads.killing import child_of
from fixserve_compat.workloads.requests import words

# The newest build with a release's optimisation. The one from source is mostly compiled at -O1.
BUILD = "9222"
_TOKENS = 64
_REQUESTS_PER_PAIR = 25
_MOST_MEGABYTES = 100
_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class TrainedModel:
    """A GGUF to stream from. `target` is the share of the bare server's speed to keep."""

    path: Callable[[], str]
    end_tokens: tuple[int, ...]
    target: float
    # What the names of its benchmarks end with.
    suffix: str = ""


def _smollm3_gguf() -> str:
    return str(written("smollm3-gguf", smollm3) / smollm3.FILE_NAME)


SMOLLM2 = TrainedModel(smollm_gguf, (0, 2), 0.99)
SMOLLM3 = TrainedModel(_smollm3_gguf, (128001, 128008, 128009, 128012), 0.995, "-smollm3")
# Each model with a number of clients, for llama-server.
WORKLOADS = ((SMOLLM2, 1), (SMOLLM2, 4), (SMOLLM3, 1))


def throughput(testbed: Testbed, model: TrainedModel, clients: int, pairs: int) -> list[Comparison]:
    """Measure llama-server's tokens a second, and the memory that the gateway then holds."""
    name = f"{clients}{model.suffix}"
    speed = Comparison(f"gateway-throughput-{name}", "tokens/s", "ratio at least", model.target)
    memory = Comparison(f"gateway-memory-{name}", "MB", "difference at most", _MOST_MEGABYTES)
    flags = ("-m", model.path(), "-c", 4096)
    with testbed.unpatched() as bare, testbed.patched() as fixed:
        starts = [partial(lab.serve, *flags, seconds=_TIMEOUT_SECONDS) for lab in (bare, fixed)]
        add_speeds(speed, pairs, starts, partial(_load, model, clients), _TOKENS)
        with starts[1]() as server:
            assert server.process is not None
            _load(model, clients, _TOKENS, server)
            memory.add(0, psutil.Process(server.process.pid).memory_info().rss / 1e6)
    return [speed, memory]


def llama_cpp_throughput(testbed: Testbed, model: TrainedModel, pairs: int) -> list[Comparison]:
    """Measure llama-cpp-python's tokens a second. It answers one request at a time."""
    name = f"throughput-llama-cpp{model.suffix}"
    result = Comparison(name, "tokens/s", "ratio at least", model.target)
    flags = ("--host", "127.0.0.1", "--model", model.path(), "--verbose", False)
    with testbed.unpatched() as bare, testbed.patched() as fixed:
        starts = [
            partial(lab.serve, *flags, ready="/docs", fresh=True, seconds=_TIMEOUT_SECONDS)
            for lab in (bare, fixed)
        ]
        add_speeds(result, pairs, starts, partial(_load, model, 1), _TOKENS)
    return [result]


def token_cost(testbed: Testbed, pairs: int) -> list[Comparison]:
    """Measure the gateway's CPU time for a long stream, less that for a short one."""
    result = Comparison("gateway-cpu-per-token", "ms", "difference at most", 0.08)
    with testbed.patched() as lab, lab.serve("-m", SMOLLM2.path(), "-c", 4096) as server:
        _load(SMOLLM2, 1, 2, server)
        for _ in range(pairs):
            short = _gateway_seconds(server, 2)
            long = _gateway_seconds(server, 2 + _TOKENS)
            result.add(0, 1000 * (long - short) / _TOKENS)
    return [result]


def _gateway_seconds(server: LiveServer, tokens: int) -> float:
    before = cpu_seconds(server, with_children=False)
    _load(SMOLLM2, 1, tokens, server)
    time.sleep(0.02)  # for what it does once a reply has gone
    return cpu_seconds(server, with_children=False) - before


def _load(model: TrainedModel, clients: int, tokens: int, server: LiveServer) -> int:
    """Stream a reply to each client at once, and return how many tokens that made."""
    no_early_end = {str(token): -100 for token in model.end_tokens}
    body = {"max_tokens": tokens, "temperature": 0, "logit_bias": no_early_end}

    def client(index: int) -> None:
        messages = [{"role": "user", "content": f"Tell a story of {words(3, index)}."}]
        require_full_length(server.chat(messages, stream=True, **body))

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))
    return clients * tokens


def latency(testbed: Testbed, pairs: int) -> list[Comparison]:
    """Time a request through the gateway, beside the same one sent straight to its child."""
    chat = {"messages": [{"role": "user", "content": words(200)}], "max_tokens": 1}
    requests = {"health": ("/health", None), "chat": ("/v1/chat/completions", chat)}
    results = []
    with testbed.patched() as lab, serve(lab) as gateway:
        # Its own child, because two processes of one program differ by more than the gateway adds.
        child = child_of(gateway)
        for name, request in requests.items():
            result = Comparison(f"gateway-latency-{name}", "ms", "difference at most", 2)
            sides = (partial(_milliseconds, server, *request) for server in (child, gateway))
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
