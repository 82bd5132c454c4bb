"""Puts each question to the bare and the patched server, and accounts for every difference."""

import itertools
import json
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from fixserve_compat import Lab
from fixserve_compat.differential.answers import Answer
from fixserve_compat.differential.claims import CLAIMS, Difference
from fixserve_compat.differential.stages import STAGES, Stage
from fixserve_compat.differential.tour import tour
from fixserve_compat.differential.traffic import questions
from fixserve_compat.differential.wire import Question, ask
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.soak.subjects import SUBJECTS
from fixserve_compat.workloads.killing import restarts

_EXAMPLES = 40
_LOG_TAIL = 2000


@dataclass
class Tally:
    """`served` are those of the `same` that both served. `claimed` counts by fix."""

    server: str
    version: str
    requests: int = 0
    seconds: float = 0
    same: int = 0
    served: int = 0
    claimed: Counter[str] = field(default_factory=Counter)
    unclaimed: int = 0
    examples: list[str] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        counts = {"claimed": dict(self.claimed), "passed": not self.unclaimed}
        return asdict(replace(self, claimed=Counter())) | counts

    def note(self, example: str) -> None:
        self.unclaimed += 1
        self.examples += [example] * (len(self.examples) < _EXAMPLES)


class _Side:
    def __init__(self, stage: Stage, lab: Lab) -> None:
        self._start = partial(stage.start, lab)
        self._is_bare_mlx_lm = lab.environment.server.name == "mlx-lm" and not lab.patched
        self.stack = ExitStack()
        self.restart()

    def restart(self) -> None:
        self.stack.close()
        self.server = self.stack.enter_context(self._start())

    def ask(self, question: Question) -> Answer:
        return ask(self.server.port, question, sorts_logprobs=self._is_bare_mlx_lm)

    def ask_and_recover(self, question: Question) -> Answer:
        """So that one crash of the bare server is one difference."""
        answer = self.ask(question)
        if answer.error == ConnectionRefusedError.__name__:  # it died after its last answer
            self.restart()
            answer = self.ask(question)
        if not answer.ok and (answer.status is None or self._has_lost_a_thread()):
            self.restart()
        return answer

    def ask_again(self, question: Question, cold: bool) -> Answer:
        if cold:
            self.restart()
        return self.ask_and_recover(question)

    def _has_lost_a_thread(self) -> bool:
        assert self.server.process is not None
        process = self.server.process
        return process.has_lost_a_thread() or "generation thread died" in process.log()


def compare(
    testbed: Testbed,
    *,
    requests: int,
    seed: int,
    progress: Callable[[str, int], object] = lambda *_: None,
) -> Tally:
    name, began = testbed.environment.server.name, time.monotonic()
    tally = Tally(name, testbed.environment.version)
    release = f"{name} {tally.version}"
    ends = [requests * s // 10 for s in itertools.accumulate(s.share for s in STAGES[name])]
    counts = [end - start for start, end in itertools.pairwise([0, *ends])]
    for number, (stage, seeded) in enumerate(zip(STAGES[name], counts, strict=True)):
        if number and not seeded:
            continue
        with testbed.unpatched() as plain, testbed.patched() as fixed, ThreadPoolExecutor() as pool:
            model = SUBJECTS[name].model(plain)
            asked = [
                *itertools.islice(questions(name, stage.routes, model, f"{seed} {number}"), seeded),
                *(() if number else tour(model)),
            ]
            starting = pool.submit(_Side, stage, fixed)
            bare, patched = _Side(stage, plain), starting.result()
            with bare.stack, patched.stack:
                for place, question in enumerate(asked):
                    answering = pool.submit(patched.ask, question)
                    answers = bare.ask_and_recover(question), answering.result()
                    _account(
                        tally, testbed, Difference(release, question, *answers, bare.ask_again)
                    )
                    progress(name, int(place < seeded))
                if count := restarts(patched.server):
                    tally.note(f"{count} restarts under fixserve: {fixed.log()[-_LOG_TAIL:]}")
    tally.seconds = time.monotonic() - began
    return tally


def _account(tally: Tally, testbed: Testbed, difference: Difference) -> None:
    tally.requests += 1
    question, bare, patched = difference.question, difference.bare, difference.patched
    places = bare.differences(patched) if question.greedy else []
    if difference.equals(bare):
        if places:
            tally.claimed[f"{tally.server}.{difference.completing(bare, places[0])}"] += 1
        tally.same += not places
        tally.served += bare.ok and not places
        return
    for claim in CLAIMS:
        fix = f"{tally.server}.{claim.fix}"
        if fix in testbed.registry.fixes and claim.covers(difference):
            tally.claimed[fix] += 1
            return
    places = [p for p in places if bare.ok and patched.ok and not difference.completing(bare, p)]
    short = {k: v for k, v in (question.body or {}).items() if len(str(v)) < 50 or k == "tools"}
    tally.note(
        f"request {tally.requests}, {question.trait or 'ordinary'}: {question.method} "
        f"{question.path} {json.dumps(short)}\n  bare: {bare.describe(places)}\n"
        f"  patched: {patched.describe(places)}"
    )
