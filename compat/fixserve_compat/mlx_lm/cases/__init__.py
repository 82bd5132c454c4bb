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
)

_PROBE = "mlx-lm.batch-probe"


def _without_rescue(case: Case) -> Case:
    """graceful-decode and batch-probe find ways past many faults, and would hide a broken fix."""

    @wraps(case.run)
    def run(lab: Lab) -> Evidence:
        yield from case.run(lab)
        if rescues := lab.log().count("while generating, at:"):
            yield Check("no request needed a rescue", False, f"{rescues} exceptions were caught")
        if case.fix != _PROBE and f"{_PROBE} warned" in lab.log():
            yield Check("the model is served in batches", False, "the probe turned them off")

    return replace(case, run=run)


CASES = [
    case if case.injected else _without_rescue(case)
    for module in (
        *(requests, penalties, caches, checkpoints, batching, architectures, graphs, adapters),
        *(recovery, token_ids, crashes, serving, texts),
    )
    for case in module.CASES
]
