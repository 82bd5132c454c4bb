"""Measures the time from a server's command to its first reply, and its memory then."""

import time
from typing import NamedTuple

from fixserve_compat import Lab
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.harness.memory import megabytes
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.soak.subjects import SUBJECTS
from fixserve_compat.workloads.requests import require

_PAIRS_PER_START = 2


class _Start(NamedTuple):
    seconds: float
    megabytes: float


def measure(testbed: Testbed, pairs: int) -> list[Comparison]:
    name = testbed.environment.server.name
    seconds = Comparison(f"launch-{name} time", "s", "difference at most", None)
    memory = Comparison(f"launch-{name} memory", "MB", "difference at most", None)
    with testbed.unpatched() as bare, testbed.patched() as fixed:
        for lab in (bare, fixed):  # fills the caches of files and of bytecode
            _start(name, lab)
        for index in range(max(2, pairs // _PAIRS_PER_START)):
            order = (fixed, bare) if index % 2 else (bare, fixed)
            starts = {lab: _start(name, lab) for lab in order}
            seconds.add(starts[bare].seconds, starts[fixed].seconds)
            memory.add(starts[bare].megabytes, starts[fixed].megabytes)
    return [seconds, memory]


def _start(name: str, lab: Lab) -> _Start:
    subject = SUBJECTS[name]
    model = subject.model(lab)
    began = time.perf_counter()
    bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(lab.directory)}
    with subject.start(lab, fresh=True, variables=bytecode) as server:
        hello = [{"role": "user", "content": "Hello"}]
        require(server.chat(hello, model=model, max_tokens=2, temperature=0))
        return _Start(time.perf_counter() - began, megabytes(server))
