"""Compares what a server said in each scene with a cold run."""

import json
import math
from collections.abc import Iterator

from fixserve_compat.architectures.answers import gap
from fixserve_compat.architectures.findings import Scene, judge
from fixserve_compat.architectures.scenes import Exchange, play
from fixserve_compat.architectures.subject import Model, Subject
from fixserve_compat.case import Check
from fixserve_compat.harness.lab import Lab
from fixserve_compat.harness.live import LiveServer
from fixserve_compat.workloads.chats import computed_tokens


class Judge:
    """Judges scenes against cold runs. It makes one run of each chat in `exchanges`."""

    def __init__(self, subject: Subject, lab: Lab, model: Model, exchanges: list[Exchange]) -> None:
        chats = {json.dumps(each.messages): each.messages for each in exchanges if each.messages}
        cold = subject.cold_runs(lab, model, list(chats.values()))
        self._subject = subject
        self._answers = dict(zip(chats, cold.answers, strict=True))
        self.rounding = cold.rounding

    def scene(self, exchange: Exchange) -> Scene:
        reply = exchange.reply
        if not reply.ok:
            return Scene(exchange.scene, "fails", None, error=str(reply))
        found = gap(self._subject.steps(reply), self._answers[json.dumps(exchange.messages)])
        number = found if math.isfinite(found) else None
        return Scene(exchange.scene, judge(found, self.rounding), number, computed_tokens(reply))


def notes_of(server: LiveServer) -> list[str]:
    """Return what the fixes say that they have turned off for the loaded model."""
    reply = server.get("/fixserve/status")
    servers = reply.events[0]["servers"] if reply.status == 200 else ()
    return [fix["note"] for each in servers for fix in each["fixes"] if fix.get("note")]


def scenes_hold(
    subject: Subject, lab: Lab, model: Model, *flags: object, within: float = 0, **scenes: bool
) -> Iterator[Check]:
    """Play the scenes, and yield a case's check for each. The flags explain a gap `within`."""
    with subject.serve(lab, model, *flags) as client:
        exchanges = play(client, **scenes)
    judged = Judge(subject, lab, model, exchanges)
    judged.rounding = max(judged.rounding, within)
    for scene in map(judged.scene, exchanges):
        seen = scene.error or f"a gap of {scene.gap}"
        yield Check(f"{scene.name}: the cold answer", not scene.is_fault, seen)
