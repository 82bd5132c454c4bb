"""Finds the arrays in a cache of any class, so that none stays pending or pins a larger one."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from fixserve import Proceed, attached
from fixserve_patches.mlx.adapter.core import Processors, mx

# A step leaves at most about ten pending nodes in a cache.
_STEPS_BETWEEN = 16


def arrays_in(value: Any) -> list[Any]:
    """In nested lists and caches. Before mlx-lm 0.32, a cache's `state` leaves some of them out."""
    if isinstance(value, (list, tuple)):
        return [array for item in value for array in arrays_in(item)]
    if value is None or type(value) is int:
        return []
    if isinstance(value, mx.array):
        return [value]
    if hasattr(type(value), "state") and hasattr(value, "__dict__"):
        return arrays_in([held for name, held in vars(value).items() if "fixserve" not in name])
    return []


def unpin(layer: Any) -> None:
    """Give each array its own memory. A slice keeps all of its source alive, counted by nobody."""

    def own(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(own, value))
        return mx.contiguous(value) if isinstance(value, mx.array) else value

    vars(layer).update({name: own(value) for name, value in vars(layer).items()})


class Settler:
    """Evaluates now and then what a generation loop updates but never reads.

    Each pending node holds a buffer, and Metal ends the process at about 500,000 of those.
    """

    def __init__(self) -> None:
        self._steps = 0

    def step(self, *state: Any) -> None:
        self._steps += 1
        if self._steps % _STEPS_BETWEEN == 0:
            mx.async_eval(arrays_in(state))

    def process(self, tokens: Any, logits: Any) -> Any:
        """A logits processor, for the tokens that the others may not look at."""
        self.step(tokens)
        return logits


def settler_of(owner: object) -> Settler:
    return attached(owner, "settler", Settler)


def settle_steps(
    proceed: Proceed[Any], /, logits_processors: Processors = None, prompt_cache: object = None
) -> Iterator[object]:
    """A step around a generator of one sequence's tokens."""
    processors = logits_processors and [*logits_processors, Settler().process]
    settler = Settler()
    with closing(proceed(logits_processors=processors)) as steps:
        for step in steps:
            # Where the caller passed no cache, upstream has made one.
            settler.step(prompt_cache or _own_caches(steps))
            yield step


def _own_caches(steps: Any) -> list[Any]:
    names = getattr(getattr(steps, "gi_frame", None), "f_locals", {})
    return [names.get(name) for name in ("prompt_cache", "model_cache", "draft_cache")]
