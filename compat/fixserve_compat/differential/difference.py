"""One question with its two answers, and the means to ask either server about it again."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

from fixserve_compat.differential.answers import Answer
from fixserve_compat.differential.as_chat import as_chat
from fixserve_compat.differential.bodies import Body
from fixserve_compat.differential.wire import Question

# Of a sampled reply, only these places can be compared.
_INDEPENDENT_OF_SAMPLING = (".usage.prompt_tokens",)


@dataclass(frozen=True)
class AddedFields:
    """Places that `fix` may add to any reply of some routes. It may also alter the `changed` ones.

    All but `fix` are patterns. `releases` is matched against the server's name and version.
    """

    fix: str
    routes: str
    added: str
    changed: str = "$^"
    releases: str = ""

    def allows(self, release: str, path: str, place: str, bare: Answer) -> bool:
        if not (re.match(self.releases, release) and re.search(self.routes, path)):
            return False
        if re.search(self.changed, place):
            return True
        return place not in bare.values and bool(re.search(self.added, place))


ADDED_FIELDS = (
    AddedFields(
        "model-list",
        "/models$",
        r"^\.data\.(context_length|max_model_len|default|owned_by|created)"
        r"|^\.has_more$|^\.data\.(type|display_name|lifecycle|max_input_tokens)$",
    ),
    AddedFields("thinking-controls", "/completions", r"^\.usage[^.]*\.completion_tokens_details\."),
    AddedFields(
        "joinable-streams", "/completions", r"\.logprobs\.content", r"^\.object$", "mlx-lm"
    ),
)


class Servers(Protocol):
    """The bare and the patched server of one release."""

    release: str

    def ask_bare(self, question: Question, *, cold: bool = False) -> Answer:
        """Ask the bare server. With `cold`, start a new one first."""

    def compare(self, question: Question) -> "Difference":
        """Ask both servers."""

    def claimant(self, difference: "Difference") -> str | None:
        """Return the fix whose claim covers a difference, if there is one."""


@dataclass
class Difference:
    """Holds what the bare and the patched server answered to one question. The two may be equal.

    `notes` holds what a rule has learnt by asking again, for the report.
    """

    servers: Servers
    question: Question
    bare: Answer
    patched: Answer
    notes: list[str] = field(default_factory=list)
    _cold_answer: Answer | None = None

    @property
    def chat(self) -> Body:
        """The request's body, in the terms of chat completions."""
        if not self.question.body:
            return {}
        return as_chat(self.question.path, self.question.body, self.servers.release)

    def ask_bare(self, body: Body, *, cold: bool = False) -> Answer:
        """Send another body to the same route of the bare server, in plain HTTP."""
        return self.servers.ask_bare(replace(self.question, body=body, manner="plain"), cold=cold)

    def cold_answer(self) -> Answer:
        """Return the answer of a new bare server, whose cache is empty."""
        if self._cold_answer is None:
            self._cold_answer = self.servers.ask_bare(self.question, cold=True)
        return self._cold_answer

    def answers_to_equivalents(self) -> Iterator[Answer]:
        """Yield the bare server's answers to the same request in its own terms.

        The cold ones come last, because each takes a new server.
        """
        bodies = self.question.equivalents or (self.question.body,)
        for cold in (False, True):
            for body in bodies:
                yield self.ask_bare(body, cold=cold)

    def places_that_differ(self, other: Answer) -> list[str]:
        """Return where the patched server's answer differs from `other`, and should not."""
        places = other.differences(self.patched)
        if self.question.greedy:
            return places
        return [place for place in places if place in _INDEPENDENT_OF_SAMPLING]

    def unexplained_places(self, other: Answer) -> list[str]:
        """Return those of `places_that_differ` that no fix may add."""
        return [p for p in self.places_that_differ(other) if not self.fix_that_adds(p, other)]

    def patched_equals(self, other: Answer) -> bool:
        """Return whether the patched server's answer is `other`, apart from added fields."""
        if other.status != self.patched.status or other.ok != self.patched.ok:
            return False
        return not self.unexplained_places(other)

    def fix_that_adds(self, place: str, other: Answer) -> str | None:
        """Return the fix that accounts for a difference from `other` at this place."""
        for added in ADDED_FIELDS:
            if added.allows(self.servers.release, self.question.path, place, other):
                return added.fix
        return None
