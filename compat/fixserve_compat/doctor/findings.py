"""Holds what the doctor found, and its reports."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from fixserve_compat.doctor.server_probe import Asked
from fixserve_compat.matrix.render import markdown_text

Verdict = Literal["sound", "fault", "cannot tell"]

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Finding:
    """Holds what an examination found.

    `cures` name the fix for a fault on each kind of server, and "*" stands for all the others.
    `shown_by` are the exchanges that would reproduce it, in order.
    """

    question: str
    verdict: Verdict
    evidence: list[str]
    cures: dict[str, str] = field(default_factory=dict)
    shown_by: Sequence[Asked] = ()


@dataclass(frozen=True)
class Answer:
    """A finding as it is reported, with the fix that cures it on this server, if any."""

    question: str
    verdict: Verdict
    evidence: list[str]
    fix: str | None
    command: str | None
    requests: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Diagnosis:
    """The report on one server."""

    fixserve: str
    server: str | None
    patched: bool
    model: str | None
    answers: list[Answer]
    software: str = ""

    @property
    def faults(self) -> list[Answer]:
        return [answer for answer in self.answers if answer.verdict == "fault"]

    @property
    def title(self) -> str:
        how = "under" if self.patched else "without"
        return f"{self.server or 'An unknown server'} {how} fixserve"

    def as_json(self) -> dict[str, Any]:
        return {"format": FORMAT_VERSION, **asdict(self)}

    def as_markdown(self) -> str:
        lines = [
            f"# {self.title}",
            "",
            f"Server: {markdown_text(self.software or 'it does not say')}. "
            f"Model: {markdown_text(str(self.model))}. From `fixserve doctor` {self.fixserve}, "
            "through `/v1/chat/completions` at temperature 0 unless a line says otherwise.",
        ]
        for answer in sorted(self.answers, key=lambda answer: answer.verdict != "fault"):
            lines += ["", f"## {answer.question}", "", f"**{answer.verdict}**", ""]
            lines += [f"- {markdown_text(line)}" for line in answer.evidence]
            if answer.requests:
                lines += ["", "To reproduce it, POST these bodies in order:", ""]
                lines += [f"    {json.dumps(request)}" for request in answer.requests]
            if answer.fix:
                lines += ["", f"Cured by `{answer.fix}`: `{answer.command}`"]
        return "\n".join(lines) + "\n"
