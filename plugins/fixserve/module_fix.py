"""A fix that is declared by a module of its own, with a decorator on each of its steps."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from fixserve.fix import Fix
from fixserve.records import Action, record
from fixserve.seam import F, Stage, Step, Timing, Wrap, WrapStage
from fixserve.serving.pipeline import RequestHook
from fixserve.upstream import Function, Namespace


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
        docstring = sys.modules[self.module].__doc__ or ""
        symptom, _, remedy = docstring.partition("\n\n")
        # The dataclass is frozen.
        object.__setattr__(self, "id", f"{server}.{name}")
        object.__setattr__(self, "symptom", symptom)
        object.__setattr__(self, "remedy", " ".join(remedy.split()))

    def at(self, *stages: Stage[F], versions: str = "") -> Callable[[F], F]:
        """Add a step to stages. A stage at a call takes the step's timing from its signature."""
        return self._adding(lambda step: [stage(step, versions) for stage in stages])

    def before(self, *calls: WrapStage | Function, versions: str = "") -> Callable[[F], F]:
        """Add a step that runs before these calls, and may return changed arguments."""
        return self._timed(Timing.BEFORE, calls, versions)

    def after(self, *calls: WrapStage | Function, versions: str = "") -> Callable[[F], F]:
        """Add a step that gets the `result` of these calls, and may return another."""
        return self._timed(Timing.AFTER, calls, versions)

    def around(self, *calls: WrapStage | Function, versions: str = "") -> Callable[[F], F]:
        """Add a step that makes these calls itself, through `proceed`, and returns the result."""
        return self._timed(Timing.AROUND, calls, versions)

    def wrap(self, owner: Namespace, name: str, parameters: str = "") -> Callable[[F], F]:
        """Add a step at a function that no other fix needs, with the timing of its signature."""
        return self._adding(lambda step: [owner.wrap(name, step, parameters)])

    def record(self, action: Action, detail: str, *, once: bool = False) -> None:
        record(self.id, action, detail, once=once)

    def frozen(self) -> Fix:
        """Return a plain, immutable `Fix`. Call this once the module has added all its parts."""
        values: dict[str, Any] = {}
        for each in fields(Fix):
            value = getattr(self, each.name)
            values[each.name] = tuple(value) if isinstance(value, list) else value
        return Fix(**values)

    def _timed(
        self, timing: Timing, calls: Sequence[WrapStage | Function], versions: str
    ) -> Callable[[F], F]:
        def parts(step: F) -> list[Wrap | Step]:
            if Timing.of(step) is not timing:
                when = timing.name.lower()
                raise TypeError(f"A step {when} a call takes {timing.value}. {step} does not.")
            return [call(step, versions) for call in calls]

        return self._adding(parts)

    def _adding(self, parts: Callable[[F], list[Wrap | Step]]) -> Callable[[F], F]:
        def add(step: F) -> F:
            self.wraps.extend(parts(step))
            return step

        return add
