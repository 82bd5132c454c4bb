"""Puts each question to the bare and the patched server, and accounts for every difference."""

import itertools
import json
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fixserve_compat.differential.difference import Difference
from fixserve_compat.differential.other_routes import other_questions
from fixserve_compat.differential.pair import Pair, start_pair
from fixserve_compat.differential.routes import ALWAYS_SERVED
from fixserve_compat.differential.setups import SETUPS, Setup
from fixserve_compat.differential.traffic import questions
from fixserve_compat.differential.wire import Question
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.workloads.killing import restarts

_MOST_EXAMPLES = 40
_LOG_TAIL = 2000


@dataclass
class Tally:
    """The counts of a run.

    `served` counts those of the `same` answers that were no error. `claimed` counts by fix.
    """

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
        return vars(self) | {"claimed": dict(self.claimed), "passed": not self.unclaimed}

    def add(self, pair: Pair, question: Question) -> None:
        """Ask both servers, and count the result as the same, as claimed or as a harm."""
        self.requests += 1
        difference = pair.compare(question)
        if _is_the_same(difference):
            self.same += 1
            if difference.bare.ok:
                self.served += 1
        elif fix_id := pair.claimant(difference):
            self.claimed[fix_id] += 1
        else:
            self.add_harm(f"request {self.requests}, {_describe(difference)}")

    def add_harm(self, example: str) -> None:
        self.unclaimed += 1
        if len(self.examples) < _MOST_EXAMPLES:
            self.examples.append(example)


def compare(
    testbed: Testbed,
    *,
    requests: int,
    seed: int,
    progress: Callable[[str, int], object] = lambda *_: None,
) -> Tally:
    """Share `requests` between the server's set-ups. The first also gets every other route."""
    name = testbed.environment.server.name
    began = time.monotonic()
    tally = Tally(name, testbed.environment.version)
    counts = _share_out(requests, SETUPS[name])
    for number, (setup, count) in enumerate(zip(SETUPS[name], counts, strict=True)):
        is_first = number == 0
        if not count and not is_first:
            continue
        with start_pair(testbed, setup) as pair:
            traffic = questions(name, setup.routes, pair.model, f"{seed} {number}")
            for question in itertools.islice(traffic, count):
                tally.add(pair, question)
                progress(name, 1)
            if is_first:
                for question in other_questions(pair.model):
                    tally.add(pair, question)
            if deaths := restarts(pair.patched.server):
                before_the_first = pair.patched.lab.log().partition(": restart")[0]
                tally.add_harm(f"{deaths} restarts under fixserve: {before_the_first[-_LOG_TAIL:]}")
    tally.seconds = time.monotonic() - began
    return tally


def _share_out(requests: int, setups: Sequence[Setup]) -> list[int]:
    tenths = itertools.accumulate(setup.tenths for setup in setups)
    ends = [requests * tenth // 10 for tenth in tenths]
    return [end - start for start, end in itertools.pairwise([0, *ends])]


def _is_the_same(difference: Difference) -> bool:
    question = difference.question
    # That the bare server lacks such a route too is no excuse.
    is_promised = question.method == "POST" and question.path in ALWAYS_SERVED
    if is_promised and difference.patched.status == 404:
        return False
    bare = difference.bare
    return difference.patched_equals(bare) and not difference.places_that_differ(bare)


def _describe(difference: Difference) -> str:
    question = difference.question
    bare = difference.bare
    patched = difference.patched
    places = difference.unexplained_places(bare) if bare.ok and patched.ok else []
    shown = {
        name: value
        for name, value in dict(question.body or {}).items()
        if len(str(value)) < 50 or name in ("tools", "response_format", "text")
    }
    lines = [
        f"{question.trait or 'ordinary'}: {question.method} {question.path} {json.dumps(shown)}",
        f"bare: {bare.describe(places)}",
        f"patched: {patched.describe(places)}",
    ]
    if patched.ok:
        lines.append(f"patched says: {patched.meaning}"[:400])
    return "\n  ".join([*lines, *difference.notes])
