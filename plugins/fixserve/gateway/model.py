"""A model that the server has loaded."""

from dataclasses import dataclass, field

from fixserve.gateway.child_process import ChildProcess
from fixserve.gateway.state import State


@dataclass(eq=False)
class LoadedModel:
    """One run of one model. Its `state` ends with it, so nothing outlives a restart by mistake.

    A backend's own subclass holds the facts that its steps need, which it finds out once.
    """

    process: ChildProcess
    state: State = field(default_factory=State, kw_only=True)
