"""Finds the arrays in a cache of any class, so that none stays pending or pins a larger one."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from fixserve import Proceed, attached
from fixserve_patches.mlx.adapter.core import Processors, mx

# A step leaves at most about ten pending nodes in a cache.
_STEPS_BETWEEN = 16


def arrays_in(value: Any) -> list[Any]:
    """Return the arrays in nested lists and caches.

    This reads a cache's attributes, since before mlx-lm 0.32 its `state` leaves some arrays out.
    """
    if isinstance(value, (list, tuple)):
        return [array for item in value for array in arrays_in(item)]
    if value is None or type(value) is int:
        return []
    if isinstance(value, mx.array):
        return [value]
    if hasattr(type(value), "state") and hasattr(value, "__dict__"):
        return arrays_in(list(own_attributes(value).values()))
    return []


def own_attributes(layer: object) -> dict[str, Any]:
    """Return the attributes of a cache's layer, without the state that fixes have attached."""
    return {name: value for name, value in vars(layer).items() if "fixserve" not in name}


def unpin(layer: Any) -> None:
    """Give each array its own memory. A slice keeps all of its source alive, counted by nobody."""

    def unpinned(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(unpinned, value))
        return mx.contiguous(value) if isinstance(value, mx.array) else value

    vars(layer).update({name: unpinned(value) for name, value in vars(layer).items()})


class Settler:
    """Evaluates now and then what a generation loop updates but never reads.

    Each pending node holds a buffer, and Metal ends the process at about 500,000 of those.
    """

    def __init__(self) -> None:
        self._steps = 0

    def step(self, *state: Any) -> None:
        """Count a step, and evaluate the arrays in `state` if their time has come."""
        self._steps += 1
        if self._steps % _STEPS_BETWEEN == 0:
            mx.async_eval(arrays_in(state))

    def process(self, tokens: Any, logits: Any) -> Any:
        """Settle the tokens, which other logits processors may never read, and keep the logits."""
        self.step(tokens)
        return logits


def settler_of(owner: object) -> Settler:
    """Return the settler that counts the steps of this batch or generator."""
    return attached(owner, "settler", Settler)


def settle_steps(
    proceed: Proceed[Any], /, logits_processors: Processors = None, prompt_cache: object = None
) -> Iterator[object]:
    """Wrap a generator of one sequence's tokens, and settle its caches as it goes."""
    processors = logits_processors and [*logits_processors, Settler().process]
    settler = Settler()
    with closing(proceed(logits_processors=processors)) as steps:
        for step in steps:
            # Where the caller passed no cache, upstream has made one.
            settler.step(prompt_cache or _own_caches(steps))
            yield step


def _own_caches(steps: Any) -> list[Any]:
    """Return the caches among the local variables of upstream's generator."""
    names = getattr(getattr(steps, "gi_frame", None), "f_locals", {})
    return [names.get(name) for name in ("prompt_cache", "model_cache", "draft_cache")]
