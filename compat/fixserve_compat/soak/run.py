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
from fixserve_compat.soak.traffic import SoakRequest, requests_of
from fixserve_compat.workloads.killing import restarts
from fixserve_compat.workloads.requests import require

FAULTS = ("deaths", "hangs", "wrong answers", "failed neighbours")
# The most that memory may grow over the second half, and the fewest requests that can show it.
MOST_GROWTH = 1.05
_ENOUGH_FOR_MEMORY = 1000
_TIMEOUT_SECONDS = 60
_EXAMPLES = 5
_ROUTE = "/v1/chat/completions"

Progress = Callable[[str, int], object]


@dataclass
class Outcome:
    """The result of one soak. `growth` is the ratio of the last memory to that at half time."""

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
        return not any(self.faults.values()) and (self.growth or 1) <= MOST_GROWTH

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"passed": self.passed}

    def note(self, fault: str, example: str, count: int = 1) -> None:
        if count and self.faults[fault] < _EXAMPLES:
            self.examples.append(f"{fault}: {example}")
        self.faults[fault] += count


class _LeftError(OSError):
    """Makes a client hang up after its first event."""


def _leave() -> None:
    raise _LeftError


class _Run:
    """A server under load, with the greedy answers and the memory samples so far."""

    def __init__(self, subject: Subject, lab: Lab, outcome: Outcome, stack: ExitStack) -> None:
        self._subject = subject
        self._lab = lab
        self._stack = stack
        self._models = (subject.model(lab), *subject.other_models)
        self._lock = threading.Lock()
        self.outcome = outcome
        self.server = self._start()
        self.answers: dict[str, Counter[str]] = defaultdict(Counter)
        self.memory: list[float] = []

    def _start(self) -> LiveServer:
        self._stack.close()
        server = self._stack.enter_context(self._subject.start(self._lab))
        server.timeout = _TIMEOUT_SECONDS
        return server

    def send(self, request: SoakRequest, client: int) -> None:
        with self._lock:  # waits for a restart
            server = self.server
        body = request.body | {"model": self._models[client % len(self._models)]}
        reply = server.post(_ROUTE, body, _leave if request.kind == "leaves" else None)
        answered = reply.status is not None and not reply.broken
        if reply.ok or request.kind == "leaves" or (request.kind == "wrong" and answered):
            if request.kind == "greedy":
                question = {name: body[name] for name in body.keys() - {"stream", "seed"}}
                self.answers[json.dumps(question, sort_keys=True)][reply.text.strip()] += 1
            return
        with self._lock:
            self._note_failure(request, reply, server)

    def _note_failure(self, request: SoakRequest, reply: Reply, server: LiveServer) -> None:
        shown = {name: value for name, value in request.body.items() if len(str(value)) < 60}
        example = f"{json.dumps(shown)} got {reply}"
        hung = "timed out" in str(reply.broken)
        if hung or request.kind != "wrong":
            self.outcome.note("hangs" if hung else "failed neighbours", example)
        if server is self.server and not self._still_serves():
            self.outcome.note("deaths", f"after {example}")
            self.server = self._start()

    def _still_serves(self) -> bool:
        greeting = [{"role": "user", "content": "Hi"}]
        return self.server.chat(greeting, model=self._models[0], max_tokens=1, temperature=0).ok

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
    """Share `requests` between `clients` that send at once, and then check the greedy answers."""
    environment = testbed.environment
    name = environment.server.name
    if subject.other_models:
        name += " with two models"
    outcome = Outcome(name, environment.version, patched, requests)
    label = f"{outcome.server}, {'patched' if patched else 'unpatched'}"
    with testbed.patched() if patched else testbed.unpatched() as lab, ExitStack() as stack:
        run = _Run(subject, lab, outcome, stack)
        began = time.monotonic()

        def client(number: int) -> None:
            share = len(range(number, requests, clients))
            its_own = requests_of(seed, number, images=subject.takes_images)
            for index, request in enumerate(itertools.islice(its_own, share)):
                run.send(request, number)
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
        second_half = samples[len(samples) // 2 :]
        outcome.growth = outcome.megabytes / statistics.median(second_half[:tenth])


def _judge_answers(
    outcome: Outcome, answers: dict[str, Counter[str]], subject: Subject, testbed: Testbed
) -> None:
    with testbed.unpatched() as lab, subject.start(lab, cold=True) as server:
        for request, texts in answers.items():
            if subject.keeps_last_prompt:
                require(server.complete("Unrelated", max_tokens=1))
            body = json.loads(request) | dict(subject.cold_fields)
            right = require(server.post(_ROUTE, body)).text.strip()
            outcome.checked += texts.total()
            for text, count in texts.items():
                if text != right:
                    outcome.note("wrong answers", f"{text!r} for {right!r}", count)
