"""Plays the scenes bare and patched, and compares each reply with a cold, unpatched run."""

import json
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from importlib import import_module
from typing import cast

from fixserve_compat.architectures.answers import gap
from fixserve_compat.architectures.findings import Finding, Outcome, Scene, Survey, judge
from fixserve_compat.architectures.scenes import Exchange, play
from fixserve_compat.architectures.subject import Model, Recipe, Subject
from fixserve_compat.chats import computed_tokens
from fixserve_compat.lab import CallError, Lab
from fixserve_compat.live import LiveServer
from fixserve_compat.testbed import Testbed

SERVERS = ("mlx-lm", "mlx-vlm", "llama-cpp", "llama-server")
_CANNOT_RUN = (CallError, RuntimeError, TimeoutError)


def subject_of(server: str) -> Subject:
    return cast(Subject, import_module(f"fixserve_compat.{server.replace('-', '_')}.architectures"))


def recipes_of(testbed: Testbed, patterns: Sequence[str] = ()) -> dict[str, Recipe]:
    with testbed.unpatched() as lab:
        recipes = subject_of(testbed.environment.server.name).recipes(lab)
    return {
        name: recipe
        for name, recipe in recipes.items()
        if any(fnmatchcase(name, pattern) for pattern in patterns or ["*"])
    }


def survey(
    testbed: Testbed,
    recipes: dict[str, Recipe],
    jobs: int = 1,
    done: Callable[[str], object] = lambda _: None,
) -> Survey:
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


def check_model(testbed: Testbed, model: Model) -> Finding:
    """Raises if the unpatched library cannot run the model, since nothing is right then."""
    subject = subject_of(testbed.environment.server.name)
    sides = [_played(subject, lab, model) for lab in (testbed.unpatched(), testbed.patched())]
    chats = {json.dumps(each.messages): each.messages for played, _ in sides for each in played}
    with testbed.unpatched() as lab:
        cold = subject.cold_runs(lab, model, list(chats.values()))
    answers = dict(zip(chats, cold.answers, strict=True))

    def scene(exchange: Exchange) -> Scene:
        if not (reply := exchange.reply).ok:
            return Scene(exchange.scene, "fails", None, error=str(reply))
        found = gap(subject.steps(reply), answers[json.dumps(exchange.messages)])
        number = found if math.isfinite(found) else None
        return Scene(exchange.scene, judge(found, cold.rounding), number, computed_tokens(reply))

    bare, patched = (Outcome(list(map(scene, played)), notes) for played, notes in sides)
    return Finding(model.name, model.layout, cold.rounding, bare, patched)


def _played(subject: Subject, lab: Lab, model: Model) -> tuple[list[Exchange], list[str]]:
    with lab, subject.serve(lab, model) as client:
        return play(client), notes_of(client.server) if lab.patched else []


def notes_of(server: LiveServer) -> list[str]:
    """What the fixes that are on say about the loaded model."""
    reply = server.get("/fixserve/status")
    servers = reply.events[0]["servers"] if reply.status == 200 else ()
    return [fix["note"] for each in servers for fix in each["fixes"] if fix.get("note")]
