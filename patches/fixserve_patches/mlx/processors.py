"""Logits processors that fixes add, and one way to wrap those of others."""

from collections.abc import Mapping, Sequence
from typing import Any

import wrapt

from fixserve import record
from fixserve_patches.mlx.adapter.core import Processor, Processors, mx
from fixserve_patches.shared.checks.fields import Fields

_DEFAULT_WINDOW = 20


class Seeded(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """A processor that is shown the whole conversation."""


class Seed:
    """Completes the tokens that upstream shows the processors of one sequence.

    Each release and path shows its own tail of the prompt. The first call comes before any
    output, so its length tells how much is missing.
    """

    def __init__(self, conversation: list[int], fix_id: str) -> None:
        self._fix_id = fix_id
        self._conversation: list[int] | None = conversation
        self._missing: Any = None
        self._shown: Any = None
        self._whole: Any = None

    def applied_to(self, processors: Processors) -> Processors:
        """Return the processors, each of which is now shown the whole conversation.

        They are proxies, because hosts look for their own by type and call their methods.
        """
        return processors and [Seeded(each, self._call) for each in processors]

    def _call(self, processor: Any, _: Any, args: Any, kwargs: Any) -> Any:
        tokens, *others = args
        if self._conversation is not None:
            count = len(self._conversation) - len(tokens)
            if count > 0:
                self._missing = mx.array(self._conversation[:count], dtype=tokens.dtype)
                record(self._fix_id, "repaired", f"showed the penalties {count} earlier tokens")
            self._conversation = None
        if tokens is not self._shown:  # the processors of one step share their tokens
            self._shown = tokens
            self._whole = tokens
            if self._missing is not None:
                self._whole = mx.concatenate([self._missing, tokens])
        return processor(self._whole, *others, **kwargs)


def steering(tokens: Sequence[int]) -> Processor:
    """Return a logits processor that forces these tokens, and leaves all later ones free."""
    wanted = list(tokens)
    prompt_length: int | None = None

    def steer(seen: Any, logits: Any) -> Any:
        nonlocal prompt_length
        if prompt_length is None:
            prompt_length = len(seen)
        position = len(seen) - prompt_length
        if position >= len(wanted):
            return logits
        chosen = mx.arange(logits.shape[-1]) == wanted[position]
        return mx.where(chosen, mx.zeros_like(logits), -mx.inf)

    return steer


def additive_penalties(body: Mapping[str, Any]) -> list[Processor]:
    """Return logits processors for the presence and frequency penalties that a request has."""
    fields = Fields(body)
    processors = []
    for kind in ("presence", "frequency"):
        penalty = fields.number(f"{kind}_penalty", -100, 1e30)
        if not penalty:
            continue
        window = fields.integer(f"{kind}_context_size", 0)
        if window is None:
            window = _DEFAULT_WINDOW
        processors.append(_penalty(penalty, window, per_occurrence=kind == "frequency"))
    return processors


def _penalty(penalty: float, window: int, *, per_occurrence: bool) -> Processor:
    def process(tokens: Any, logits: Any) -> Any:
        counts = mx.zeros(logits.shape[-1]).at[tokens[-window:]].add(1)
        weights = counts if per_occurrence else mx.minimum(counts, 1)
        return logits - (penalty * weights).astype(logits.dtype)

    return process
