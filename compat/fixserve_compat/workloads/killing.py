"""Kills a server's process under streaming load. Every `supervision` is judged by this."""

import os
import random
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from fixserve_compat import Check, Evidence, LiveServer, Reply
from fixserve_compat.workloads.requests import ONLY_WORDS, words

Request = Callable[[], Reply]
# What a reply says, and how it ends.
Outcome = Callable[[Reply], object]

_WAIT_SECONDS = 90
# A Python server takes seconds to start again, which the whole matrix cannot afford 100 times.
PYTHON_KILLS = int(os.environ.get("COMPAT_KILLS", "1"))


def server_pid(server: LiveServer) -> int:
    """Return the pid of the process that generates, which is the child if there is a gateway."""
    assert server.process is not None
    child = _child_status(server)
    return int(child["pid"] if child else server.process.pid)


def _child_status(server: LiveServer) -> dict[str, Any]:
    """Return what a gateway's status says of its child. It is empty if there is no gateway."""
    status = server.get("/fixserve/status")
    if status.status != 200:
        return {}
    return status.events[0].get("child") or {}


def child_of(gateway: LiveServer) -> LiveServer:
    """Return a client of the gateway's llama-server, on its private socket."""
    import psutil

    child = LiveServer(0)
    command = psutil.Process(server_pid(gateway)).cmdline()
    child.unix_socket = command[command.index("--host") + 1]
    return child


def restarts(server: LiveServer) -> int:
    """Return how often the gateway has restarted its child."""
    return int(_child_status(server).get("restarts", 0))


def text_and_ending(reply: Reply) -> object:
    reasons = [choice["finish_reason"] for choice in reply.choices if choice.get("finish_reason")]
    return reply.text, reasons


def python_load(server: LiveServer) -> list[Request]:
    """Return three requests for a Python server: two for streams, and one for a whole reply."""
    body = {"max_tokens": 12, "temperature": 0, "logit_bias": ONLY_WORDS["logit_bias"]}
    return [partial(server.complete, words(5, n), stream=n < 2, **body) for n in range(3)]


def _is_running(server: LiveServer) -> bool:
    return server.process is not None and server.process.poll() is None


def _wait_until(server: LiveServer, condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _WAIT_SECONDS
    while _is_running(server) and time.monotonic() < deadline:
        if condition():
            return True
        time.sleep(0.01)
    return False


def killed_under_load(
    server: LiveServer,
    requests: Sequence[Request],
    kills: int,
    *,
    resumes: bool,
    outcome: Outcome = text_and_ending,
) -> Evidence:
    """Kill the server `kills` times, while a client for each request sends it over and over.

    With `resumes`, every reply must be whole. Otherwise a clear error is allowed too.
    """
    began = time.monotonic()
    right = [outcome(request()) for request in requests]
    longest_pause = (time.monotonic() - began) / 2
    chance = random.Random(0)
    done = threading.Event()
    tally: Counter[str] = Counter()
    wrong: list[str] = []

    def keep_asking(request: Request, expected: object) -> None:
        while not done.is_set() and not wrong:
            reply = request()
            is_whole = reply.status == 200 and not reply.error and not reply.broken
            if is_whole and outcome(reply) == expected:
                tally["whole"] += 1
            elif not resumes and reply.has_openai_error and not reply.broken:
                tally["clear errors"] += 1
            else:
                wrong.append(f"{reply} {outcome(reply)}, where {expected} is right")

    def is_back(dead: int) -> bool:
        return server.get("/health").status not in (None, 503) and server_pid(server) != dead

    with ThreadPoolExecutor(len(requests)) as pool:
        clients = [pool.submit(keep_asking, *pair) for pair in zip(requests, right, strict=True)]
        try:
            while tally["kills"] < kills and not wrong:
                pid = server_pid(server)
                time.sleep(chance.uniform(0, longest_pause))
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                tally["kills"] += 1
                if not _wait_until(server, partial(is_back, pid)):
                    break
        finally:
            done.set()
        for client in clients:
            client.result()
    promise = "its whole reply" if resumes else "its whole reply or a clear error"
    holds = not wrong and tally["kills"] == kills and tally["whole"] > 0
    yield Check(
        f"over {kills} kills each client gets {promise}", holds, f"{dict(tally)} {wrong[:2]}"
    )
    yield Check.equal("afterwards it answers as before", outcome(requests[0]()), right[0])
