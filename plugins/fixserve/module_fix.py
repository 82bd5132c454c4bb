"""A fix that is declared by a module of its own, with a decorator on each of its steps."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fixserve.events import Action, record
from fixserve.fix import Fix
from fixserve.seam import F, Stage, Step, Wrap
from fixserve.serving.pipeline import RequestHook
from fixserve.upstream import Namespace


@dataclass(frozen=True, kw_only=True)
class ModuleFix(Fix):
    """The fix of a module `SERVER.fixes.NAME`, whose docstring is its symptom, then its remedy."""

    module: str = field(kw_only=False)
    id: str = ""
    symptom: str = ""
    wraps: list[Wrap | Step] = field(default_factory=list)
    request_hooks: list[RequestHook] = field(default_factory=list)

    def __post_init__(self) -> None:
        *_, server, _, name = self.module.replace("_", "-").split(".")
        symptom, _, remedy = (sys.modules[self.module].__doc__ or "").partition("\n\n")
        vars(self).update(id=f"{server}.{name}", symptom=symptom, remedy=" ".join(remedy.split()))

    def at(self, *stages: Stage[F], versions: str = "") -> Callable[[F], F]:
        return self._adding(lambda step: [stage(step, versions) for stage in stages])

    def wrap(self, owner: Namespace, name: str, parameters: str = "") -> Callable[[F], F]:
        """For a seam that no other fix needs."""
        return self._adding(lambda step: [owner.wrap(name, step, parameters)])

    def record(self, action: Action, detail: str, *, once: bool = False) -> None:
        record(self.id, action, detail, once=once)

    def frozen(self) -> Fix:
        """A plain fix, once the module has added all its parts."""
        own: dict[str, Any] = {k: (*v,) if type(v) is list else v for k, v in vars(self).items()}
        return Fix(**{name: own[name] for name in own.keys() - {"module"}})

    def _adding(self, parts: Callable[[F], list[Wrap | Step]]) -> Callable[[F], F]:
        def add(step: F) -> F:
            self.wraps.extend(parts(step))
            return step

        return add
