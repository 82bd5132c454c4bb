"""Says what the check needs to know of each server."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from fixserve_compat.architectures.answers import Step
from fixserve_compat.architectures.scenes import Client
from fixserve_compat.harness.lab import Lab
from fixserve_compat.harness.live import Reply
from fixserve_compat.workloads.chats import Messages


@dataclass(frozen=True)
class Model:
    """A model to check. A server is started with `path`, and `layout` names its kinds of cache."""

    name: str
    path: str
    layout: str = ""
    # How much longer than usual the messages are, in characters.
    scale: int = 1
    # A user's model runs with the server's own settings, which may round.
    is_own: bool = False
    sees_images: bool = True

    @property
    def seconds(self) -> float:
        """Return how long its server may take to start, or to reply. A user's model may be huge."""
        return 1800 if self.is_own else 300


@dataclass(frozen=True)
class ColdRuns:
    """The right answers. `rounding` is the largest gap that the model's precision explains."""

    answers: list[list[Step]]
    rounding: float = 0.0


# Writes the models of one architecture, or raises.
Recipe = Callable[[Lab], list[Model]]


class Subject(Protocol):
    """A module for one server. Each lab is unpatched, except the one to serve in."""

    def recipes(self, lab: Lab) -> dict[str, Recipe]: ...

    def serve(self, lab: Lab, model: Model, *flags: object) -> AbstractContextManager[Client]: ...

    def steps(self, reply: Reply) -> list[Step]: ...

    def cold_runs(self, lab: Lab, model: Model, chats: list[Messages]) -> ColdRuns: ...
