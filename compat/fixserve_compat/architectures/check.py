"""Plays the scenes bare and patched, and compares each reply with a cold, unpatched run."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import import_module
from typing import cast

from fixserve_compat.architectures.findings import Finding, Outcome, Survey
from fixserve_compat.architectures.judging import Judge, notes_of
from fixserve_compat.architectures.scenes import Exchange, play
from fixserve_compat.architectures.session import run as session
from fixserve_compat.architectures.subject import Model, Recipe, Subject
from fixserve_compat.harness.lab import CallError, Lab
from fixserve_compat.harness.live import Reply
from fixserve_compat.harness.testbed import Testbed

SERVERS = ("mlx-lm", "mlx-vlm", "llama-cpp", "llama-server")
# The check of answers, and the session.
STEPS_FOR_AN_OWN_MODEL = 1 + session.STEPS
_CANNOT_RUN = (CallError, RuntimeError, TimeoutError)


def subject_of(server: str) -> Subject:
    """Return the module that knows how to check a server."""
    return cast(Subject, import_module(f"fixserve_compat.{server.replace('-', '_')}.architectures"))


def survey(
    testbed: Testbed,
    recipes: dict[str, Recipe],
    jobs: int = 1,
    done: Callable[[str], object] = lambda _: None,
) -> Survey:
    """Build and check each recipe's models. One that cannot run is listed with the reason."""
    findings: list[Finding] = []
    unchecked: dict[str, str] = {}

    def run(name: str) -> None:
        try:
            with testbed.unpatched() as lab:
                models = recipes[name](lab)
            findings.extend(check_model(testbed, model) for model in models)
        except _CANNOT_RUN as error:
            unchecked[name] = str(error).strip().splitlines()[-1][:200]
        done(name)

    pool = ThreadPoolExecutor(jobs)
    try:
        list(pool.map(run, recipes))
    finally:
        pool.shutdown(cancel_futures=True)
    findings.sort(key=lambda finding: finding.model.lower())
    environment = testbed.environment
    return Survey(
        environment.server.name, environment.version, findings, dict(sorted(unchecked.items()))
    )


def survey_own_model(
    testbed: Testbed, model: Model, progress: Callable[[str, int], object]
) -> Survey:
    """Check a user's model's answers and, if this server can load it, time a session."""
    title = f"{testbed.environment.server.name} {testbed.environment.version}"
    progress(f"{title}, checking the answers", 0)
    found = survey(testbed, {model.name: lambda _: [model]})
    if not found.findings:
        return found
    timed = session.measure(testbed, model, lambda step: progress(f"{title}, {step}", 1))
    return replace(found, session=timed)


def check_model(testbed: Testbed, model: Model) -> Finding:
    """Check one model. Raise if the unpatched library cannot run it, as no answer is right then."""
    subject = subject_of(testbed.environment.server.name)
    bare_exchanges, _ = _played(subject, testbed.unpatched(), model)
    patched_exchanges, notes = _played(subject, testbed.patched(), model)
    with testbed.unpatched() as lab:
        judged = Judge(subject, lab, model, bare_exchanges + patched_exchanges)
    bare = Outcome([judged.scene(exchange) for exchange in bare_exchanges])
    patched = Outcome([judged.scene(exchange) for exchange in patched_exchanges], notes)
    return Finding(model.name, model.layout, judged.rounding, bare, patched)


def _played(subject: Subject, lab: Lab, model: Model) -> tuple[list[Exchange], list[str]]:
    """Return the exchanges of all scenes, and the notes in fixserve's status."""
    try:
        with lab, subject.serve(lab, model) as client:
            exchanges = play(client)
            notes = notes_of(client.server) if lab.patched else []
            return exchanges, notes
    except RuntimeError as error:
        if not lab.patched:
            raise
        # It did start bare, so this is a fault and no reason to leave the model out.
        return [Exchange("start", [], Reply(broken=str(error)[-300:]))], []
