"""Drives the traffic, restarts a server that dies, and checks the answers."""

import itertools
import json
import statistics
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from typing import Any

import psutil

from fixserve_compat import Lab, LiveServer, Reply
from fixserve_compat.harness.memory import megabytes
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.soak.subjects import Subject
from fixserve_compat.soak.traffic import Order, orders
from fixserve_compat.workloads.killing import restarts
from fixserve_compat.workloads.requests import require

FAULTS = ("deaths", "hangs", "wrong answers", "failed neighbours")
# The most that memory may grow over the second half, and the fewest requests that can show it.
FLAT = 1.05
_ENOUGH_FOR_MEMORY = 1000
_PATIENCE_SECONDS = 60
_EXAMPLES = 5
_ROUTE = "/v1/chat/completions"

Progress = Callable[[str, int], object]


@dataclass
class Outcome:
    server: str
    version: str
    patched: bool
    requests: int
    seconds: float = 0
    checked: int = 0
    faults: dict[str, int] = field(default_factory=lambda: dict.fromkeys(FAULTS, 0))
    examples: list[str] = field(default_factory=list)
    megabytes: float = 0
    growth: float | None = None

    @property
    def passed(self) -> bool:
        return not any(self.faults.values()) and (self.growth or 1) <= FLAT

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"passed": self.passed}

    def note(self, fault: str, example: str, count: int = 1) -> None:
        if count and self.faults[fault] < _EXAMPLES:
            self.examples.append(f"{fault}: {example}")
        self.faults[fault] += count


class _LeftError(OSError):
    pass


def _leave() -> None:
    raise _LeftError


class _Run:
    def __init__(self, subject: Subject, lab: Lab, outcome: Outcome, stack: ExitStack) -> None:
        self._subject, self._lab, self._stack = subject, lab, stack
        self._models = (subject.model(lab), *subject.other_models)
        self._lock = threading.Lock()
        self.outcome = outcome
        self.server = self._start()
        self.answers: dict[str, Counter[str]] = defaultdict(Counter)
        self.memory: list[float] = []

    def _start(self) -> LiveServer:
        self._stack.close()
        server = self._stack.enter_context(self._subject.start(self._lab))
        server.timeout = _PATIENCE_SECONDS
        return server

    def send(self, order: Order, client: int) -> None:
        with self._lock:  # waits for a restart
            server = self.server
        body = order.body | {"model": self._models[client % len(self._models)]}
        reply = server.post(_ROUTE, body, _leave if order.kind == "leaves" else None)
        answered = reply.status is not None and not reply.broken
        if reply.ok or order.kind == "leaves" or (order.kind == "wrong" and answered):
            if order.kind == "greedy":
                question = {name: body[name] for name in body.keys() - {"stream", "seed"}}
                self.answers[json.dumps(question, sort_keys=True)][reply.text.strip()] += 1
            return
        with self._lock:
            self._note_failure(order, reply, server)

    def _note_failure(self, order: Order, reply: Reply, server: LiveServer) -> None:
        shown = {name: value for name, value in order.body.items() if len(str(value)) < 60}
        example = f"{json.dumps(shown)} got {reply}"
        hung = "timed out" in str(reply.broken)
        if hung or order.kind != "wrong":
            self.outcome.note("hangs" if hung else "failed neighbours", example)
        if (
            server is self.server
            and not server.chat(
                [{"role": "user", "content": "Hi"}],
                model=self._models[0],
                max_tokens=1,
                temperature=0,
            ).ok
        ):
            self.outcome.note("deaths", f"after {example}")
            self.server = self._start()

    def measure_memory(self) -> None:
        with suppress(psutil.Error):
            self.memory.append(megabytes(self.server))


def soak(
    subject: Subject,
    testbed: Testbed,
    *,
    patched: bool,
    requests: int,
    clients: int,
    seed: int,
    progress: Progress = lambda *_: None,
) -> Outcome:
    environment = testbed.environment
    name = environment.server.name + " with two models" * bool(subject.other_models)
    outcome = Outcome(name, environment.version, patched, requests)
    label = f"{outcome.server}, {'patched' if patched else 'unpatched'}"
    with testbed.patched() if patched else testbed.unpatched() as lab, ExitStack() as stack:
        run, began = _Run(subject, lab, outcome, stack), time.monotonic()

        def client(number: int) -> None:
            share = len(range(number, requests, clients))
            its_own = orders(seed, number, images=subject.takes_images)
            for index, order in enumerate(itertools.islice(its_own, share)):
                run.send(order, number)
                progress(label, 1)
                if number == 0 and index % 5 == 0:
                    run.measure_memory()

        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(client, range(clients)))
        outcome.seconds = time.monotonic() - began
        # The gateway hides a death from the clients, but it is one.
        outcome.note("deaths", "the gateway restarted the server", restarts(run.server))
    _judge_memory(outcome, run.memory)
    _judge_answers(outcome, run.answers, subject, testbed)
    return outcome


def _judge_memory(outcome: Outcome, samples: list[float]) -> None:
    tenth = max(len(samples) // 10, 1)
    outcome.megabytes = statistics.median(samples[-tenth:] or [0])
    if outcome.requests >= _ENOUGH_FOR_MEMORY and not outcome.faults["deaths"]:
        outcome.growth = outcome.megabytes / statistics.median(samples[len(samples) // 2 :][:tenth])


def _judge_answers(
    outcome: Outcome, answers: dict[str, Counter[str]], subject: Subject, testbed: Testbed
) -> None:
    with testbed.unpatched() as lab, subject.start(lab, cold=True) as server:
        for request, texts in answers.items():
            if subject.keeps_last_prompt:
                require(server.complete("Unrelated", max_tokens=1))
            right = require(
                server.post(_ROUTE, json.loads(request) | dict(subject.cold_fields))
            ).text.strip()
            outcome.checked += texts.total()
            for text, count in texts.items():
                outcome.note("wrong answers", f"{text!r} for {right!r}", count * (text != right))
