"""The result of a benchmark."""

import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Goal = Literal[
    "ratio at least",
    "ratio at most",
    "difference at most",
    "peak ratio at most",
    "excess over twice at most",
]


@dataclass(frozen=True)
class Comparison:
    """Paired samples. The figure is the median over the pairs, which shrugs off a busy moment.

    One with no `target` is only reported.
    """

    name: str
    unit: str
    goal: Goal
    target: float | None
    unpatched: list[float] = field(default_factory=list)
    patched: list[float] = field(default_factory=list)

    def add(self, unpatched: float, patched: float) -> None:
        self.unpatched.append(unpatched)
        self.patched.append(patched)

    def add_pairs(
        self, count: int, unpatched: Callable[[], float], patched: Callable[[], float]
    ) -> None:
        """Measure both `count` times, swapping which goes first."""
        for _ in range(count):
            if len(self.patched) % 2 == 0:
                self.unpatched.append(unpatched())
                self.patched.append(patched())
            else:
                self.patched.append(patched())
                self.unpatched.append(unpatched())

    @property
    def figures(self) -> list[float]:
        """The ratio or the difference of each pair, as the goal has it."""
        pairs = zip(self.unpatched, self.patched, strict=True)
        if "twice" in self.goal:
            return [patched - 2 * bare for bare, patched in pairs]
        if "ratio" in self.goal:
            return [patched / bare for bare, patched in pairs]
        return [patched - bare for bare, patched in pairs]

    @property
    def figure(self) -> float:
        return max(self.figures) if "peak" in self.goal else statistics.median(self.figures)

    @property
    def quartiles(self) -> tuple[float, float]:
        # Doubled, because `quantiles` refuses a single sample.
        low, _, high = statistics.quantiles(self.figures * 2, n=4, method="inclusive")
        return low, high

    @property
    def met(self) -> bool:
        if self.target is None:
            return True
        at_least = self.goal.endswith("least")
        return self.figure >= self.target if at_least else self.figure <= self.target

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"figure": self.figure, "quartiles": self.quartiles, "met": self.met}
