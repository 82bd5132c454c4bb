"""Runs the probes, and names the cure for each fault."""

from collections.abc import Callable, Iterable

import fixserve
from fixserve.host.registry import Registry
from fixserve_compat.doctor import agents, answers, inputs, recomputing
from fixserve_compat.doctor.findings import Answer, Diagnosis, Finding
from fixserve_compat.doctor.server_probe import ServerProbe

Examination = Callable[[ServerProbe], Iterable[Finding]]

_HARMLESS: list[Examination] = [
    answers.cache_hits,
    answers.penalties_on_cache_hits,
    answers.neighbours,
    answers.penalty_names,
    inputs.large_schemas,
    recomputing.recomputed_tokens,
    agents.apis,
    agents.roles,
    agents.tool_calls,
    agents.full_context,
]


def probes(*, destructive: bool) -> list[Examination]:
    """Return the examinations to run. A `destructive` one may end the server."""
    return [*_HARMLESS, inputs.killers] if destructive else list(_HARMLESS)


def examine(
    probe: ServerProbe,
    registry: Registry,
    chosen: Iterable[Examination],
    progress: Callable[[str, int], object] = lambda *_: None,
) -> Diagnosis:
    """Run the chosen examinations on a server."""
    found: list[Finding] = []
    for check in chosen:
        stage = check.__name__.replace("_", " ")
        progress(stage, 0)
        found += check(probe)
        progress(stage, 1)
    replies = [_with_cure(finding, probe, registry) for finding in found]
    return Diagnosis(
        fixserve.__version__,
        probe.kind,
        probe.patched,
        probe.model,
        replies,
        probe.software,
    )


def _with_cure(finding: Finding, probe: ServerProbe, registry: Registry) -> Answer:
    cure = finding.cures.get(probe.kind or "*", finding.cures.get("*"))
    fix = f"{probe.kind}.{cure}"
    found = (finding.question, finding.verdict, finding.evidence)
    if finding.verdict != "fault":
        return Answer(*found, None, None)
    requests = [asked.request for asked in finding.shown_by]
    if fix not in registry.fixes:
        return Answer(*found, None, None, requests)
    start = f"fixserve {probe.kind} ARGS"
    command = f"fixserve status {probe.server.url}" if probe.patched else start
    return Answer(*found, fix, command, requests)
