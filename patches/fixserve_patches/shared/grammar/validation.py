"""Checks replies against schemas, in a small pool of processes that are free to die.

Checks wait their turn, and their limit is on CPU time, so load never changes a verdict.
"""

import asyncio
import json
import selectors
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from fixserve import ApiError

WORKERS = 2
CPU_SECONDS = 2
MEMORY_BYTES = 2**30

_SCRIPT = Path(__file__).with_name("check_worker.py")
# A worker ends itself when it is idle, and may be killed from outside. Neither is a verdict.
_ENDINGS_WITHOUT_VERDICT = (-signal.SIGALRM, -signal.SIGKILL, -signal.SIGTERM)
_TRIES = 3
_MEMORY_WATCH_SECONDS = 0.02


@dataclass(frozen=True)
class Verdict:
    """The result of a check. `problem` says what a text breaks, without quoting it.

    Text that is not JSON breaks nothing. `skipped` are the keywords whose value makes no sense,
    such as a pattern that does not parse.
    """

    problem: str | None = None
    skipped: tuple[str, ...] = ()


async def check_all(schema: Any, text: str) -> Verdict:
    """Check every keyword of a schema."""
    return await _ask(schema, text, only_relaxed=False)


async def check_relaxed(schema: Any, text: str) -> Verdict:
    """Check the keywords that were renamed to keep them from llama.cpp, such as `x-pattern`."""
    return await _ask(schema, text, only_relaxed=True)


class _Worker(threading.local):
    """Each thread of the pool has one process, which is started when it is needed."""

    _process: "subprocess.Popen[bytes] | None" = None

    def ask(self, schema: Any, text: str, only_relaxed: bool) -> Verdict:
        question = json.dumps([schema, text, only_relaxed]).encode() + b"\n"
        for _ in range(_TRIES):
            try:
                process = self._process or _start()
            except OSError:
                break
            self._process = process
            if line := _exchange(process, question):
                problem, skipped = json.loads(line)
                return Verdict(problem, tuple(skipped))
            self._process = None
            with suppress(BrokenPipeError), process:  # this closes its pipes
                pass
            if process.wait() not in _ENDINGS_WITHOUT_VERDICT:
                raise ApiError(
                    "The reply cannot be checked against its schema within the limits on time, "
                    "memory and depth. Simplify the schema's patterns and references.",
                    status=400,
                    code="invalid_grammar",
                )
        message = "No process could be kept running to check the reply. Send the request again."
        raise ApiError(message, status=503, code="server_unavailable")


def _start() -> "subprocess.Popen[bytes]":
    # It ends with its input, and so with the gateway. In its own session, Ctrl-C passes it by.
    return subprocess.Popen(
        [sys.executable, str(_SCRIPT), str(CPU_SECONDS), str(MEMORY_BYTES)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _exchange(process: "subprocess.Popen[bytes]", question: bytes) -> bytes:
    """Send a question, and return the answer, or nothing if the process has ended."""
    assert process.stdin is not None
    assert process.stdout is not None
    with suppress(BrokenPipeError):
        process.stdin.write(question)
        process.stdin.flush()
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while not selector.select(_MEMORY_WATCH_SECONDS):
            _end_if_too_large(process)
    return process.stdout.readline()


def _end_if_too_large(process: "subprocess.Popen[bytes]") -> None:
    """Bound a worker's memory on macOS, where the process cannot do so itself."""
    with suppress(psutil.Error):
        if psutil.Process(process.pid).memory_info().rss > MEMORY_BYTES:
            process.send_signal(signal.SIGUSR1)  # it has no handler, and SIGKILL is no verdict


_pool = ThreadPoolExecutor(WORKERS, thread_name_prefix="fixserve-check")
_worker = _Worker()


async def _ask(schema: Any, text: str, *, only_relaxed: bool) -> Verdict:
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(_pool, _worker.ask, schema, text, only_relaxed)
