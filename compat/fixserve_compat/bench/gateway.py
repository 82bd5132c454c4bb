"""What the gateway costs in front of llama-server."""

import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

from fixserve_compat import LiveServer
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.bench.turns import seconds_in_turns
from fixserve_compat.killing import server_pid
from fixserve_compat.llama_cpp.serving import smollm_gguf
from fixserve_compat.llama_server.serving import serve
from fixserve_compat.testbed import Testbed
from fixserve_compat.workloads import require, words

# The newest build with a release's optimisation. The one from source is compiled in haste.
BUILD = "9222"
CLIENTS = (1, 4)
_TOKENS = 64
_PAIRS_PER_START = 2
_REQUESTS_PER_PAIR = 25
_MOST_MEGABYTES = 100


def throughput(testbed: Testbed, clients: int, pairs: int) -> list[Comparison]:
    speed = Comparison(f"gateway-throughput-{clients}", "tokens/s", "ratio at least", 0.98)
    memory = Comparison(f"gateway-memory-{clients}", "MB", "difference at most", _MOST_MEGABYTES)
    flags = ("-m", smollm_gguf(), "-c", 4096)
    with testbed.unpatched() as bare, testbed.patched() as fixed:
        while len(speed.patched) < pairs:
            with bare.serve(*flags) as first, fixed.serve(*flags) as second:
                seconds_in_turns((first, second), partial(_load, clients, 4))
                for _ in range(_PAIRS_PER_START):
                    times = seconds_in_turns((first, second), partial(_load, clients, _TOKENS))
                    speed.unpatched.append(clients * _TOKENS / times[0])
                    speed.patched.append(clients * _TOKENS / times[1])
                assert second.process is not None
                memory.unpatched.append(0)
                memory.patched.append(psutil.Process(second.process.pid).memory_info().rss / 1e6)
    return [speed, memory]


def _load(clients: int, tokens: int, server: LiveServer) -> None:
    def client(index: int) -> None:
        messages = [{"role": "user", "content": f"Tell a story of {words(3, index)}."}]
        require(
            server.chat(messages, max_tokens=tokens, temperature=0, ignore_eos=True, stream=True)
        )

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))


def latency(testbed: Testbed, pairs: int) -> list[Comparison]:
    chat = {"messages": [{"role": "user", "content": words(200)}], "max_tokens": 1}
    requests = {"health": ("/health", None), "chat": ("/v1/chat/completions", chat)}
    results = []
    with testbed.patched() as lab, serve(lab) as second:
        # Its own child, because two processes of one program differ by more than the gateway adds.
        first = LiveServer(int(psutil.Process(server_pid(second)).cmdline()[-1]))
        for name, request in requests.items():
            result = Comparison(f"gateway-latency-{name}", "ms", "difference at most", 2)
            sides = (partial(_milliseconds, server, *request) for server in (first, second))
            result.add_pairs(pairs * _REQUESTS_PER_PAIR, *sides)
            results.append(result)
    return results


def _milliseconds(server: LiveServer, path: str, body: object) -> float:
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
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
