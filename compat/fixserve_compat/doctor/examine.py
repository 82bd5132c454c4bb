"""Runs the probes, and names the cure for each fault."""

from collections.abc import Callable, Iterable

import fixserve
from fixserve.registry import Registry
from fixserve_compat.doctor import answers, inputs, recomputing
from fixserve_compat.doctor.findings import Answer, Diagnosis, Finding
from fixserve_compat.doctor.patient import Patient

Probe = Callable[[Patient], Iterable[Finding]]

_HARMLESS: list[Probe] = [
    answers.cache_hits,
    answers.penalties_on_cache_hits,
    answers.neighbours,
    answers.penalty_names,
    inputs.large_schemas,
    recomputing.recomputed_tokens,
]


def probes(*, destructive: bool) -> list[Probe]:
    return [*_HARMLESS, *([inputs.killers] if destructive else [])]


def examine(
    patient: Patient,
    registry: Registry,
    chosen: Iterable[Probe],
    progress: Callable[[str, int], object] = lambda *_: None,
) -> Diagnosis:
    found: list[Finding] = []
    for probe in chosen:
        stage = probe.__name__.replace("_", " ")
        progress(stage, 0)
        found += probe(patient)
        progress(stage, 1)
    replies = [_with_cure(finding, patient, registry) for finding in found]
    return Diagnosis(
        fixserve.__version__,
        patient.kind,
        patient.patched,
        patient.model,
        replies,
        patient.software,
    )


def _with_cure(finding: Finding, patient: Patient, registry: Registry) -> Answer:
    fix = f"{patient.kind}.{finding.cures.get(patient.kind or '*', finding.cures.get('*'))}"
    found = (finding.question, finding.verdict, finding.evidence)
    if finding.verdict != "fault":
        return Answer(*found, None, None)
    requests = [asked.request for asked in finding.shown_by]
    if fix not in registry.fixes:
        return Answer(*found, None, None, requests)
    start = f"fixserve {patient.kind} ARGS"
    command = f"fixserve status {patient.server.url}" if patient.patched else start
    return Answer(*found, fix, command, requests)
