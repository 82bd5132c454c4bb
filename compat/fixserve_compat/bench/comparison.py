"""The result of a benchmark."""

import operator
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
            sides = [(self.unpatched, unpatched), (self.patched, patched)]
            for samples, measure in sides[:: -1 if len(self.patched) % 2 else 1]:
                samples.append(measure())

    @property
    def figures(self) -> list[float]:
        if "twice" in self.goal:
            return [
                ours - 2 * bare for ours, bare in zip(self.patched, self.unpatched, strict=True)
            ]
        compare = operator.truediv if "ratio" in self.goal else operator.sub
        return list(map(compare, self.patched, self.unpatched))

    @property
    def figure(self) -> float:
        return (max if "peak" in self.goal else statistics.median)(self.figures)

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
