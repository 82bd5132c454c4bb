"""Every case for mlx-lm."""

from dataclasses import replace
from functools import wraps

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.mlx_lm.cases import (
    adapters,
    architectures,
    batching,
    caches,
    checkpoints,
    crashes,
    graphs,
    penalties,
    recovery,
    requests,
    serving,
    texts,
    token_ids,
    waiting,
)

_PROBE = "mlx-lm.batch-probe"


def _without_rescue(case: Case) -> Case:
    """Return the case with checks that neither graceful-decode nor batch-probe had to step in.

    They find ways past many faults, and would hide a broken fix.
    """

    @wraps(case.run)
    def run(lab: Lab) -> Evidence:
        yield from case.run(lab)
        if rescues := lab.log().count("while generating, at:"):
            yield Check("no request needed a rescue", False, f"{rescues} exceptions were caught")
        if case.fix != _PROBE and f"{_PROBE} warned" in lab.log():
            yield Check("the model is served in batches", False, "the probe turned them off")

    return replace(case, run=run)


_ALL = [
    *requests.CASES,
    *penalties.CASES,
    *caches.CASES,
    *checkpoints.CASES,
    *batching.CASES,
    *architectures.CASES,
    *graphs.CASES,
    *adapters.CASES,
    *recovery.CASES,
    *token_ids.CASES,
    *crashes.CASES,
    *serving.CASES,
    *texts.CASES,
    *waiting.CASES,
]
CASES = [case if case.injected else _without_rescue(case) for case in _ALL]
