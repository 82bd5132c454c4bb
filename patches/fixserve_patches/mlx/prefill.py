"""Reads a prompt so that a step which the device fails is undone, and read again in smaller ones.

Upstream's own loop goes on as if nothing had happened, and so do the replies beside it.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, TypeVar

import wrapt

from fixserve import Proceed, Scoped, record, temporarily
from fixserve.progress import count_step
from fixserve.records import log_failure
from fixserve_patches.mlx.adapter.core import Cache, is_a_rank, mx
from fixserve_patches.mlx.adapter.rollback import Rollback, position_of
from fixserve_patches.mlx.cache_arrays import arrays_in
from fixserve_patches.mlx.failure import StepsExhaustedError, kind_of, message_of
from fixserve_patches.mlx.recovery import settle_device
from fixserve_patches.mlx.step_limits import step_limits_of
from fixserve_patches.shared.retry import Kind, Recovery

T = TypeVar("T")
# This returns the keyword arguments of a model's call for the tokens from one index to another.
Cut = Callable[[dict[str, Any], int, int], dict[str, Any]]
_SECONDS_AFTER_A_RESET = 0.1
_SHORT_STEP = 64
_LONG_CACHE = 256


class PrefillOwner:
    """Defines what a prefill asks of the scheduler that runs it.

    This base class suits no scheduler.
    """

    def largest_step(self) -> int | None:
        """Return the most tokens that a step may read, or None for any number."""
        return None

    def make_room(self, *, keep_own: bool) -> None:
        """Take prompt caches out of memory: those of other conversations, or all."""

    def note_prompt_read(self, cache: Cache) -> None:
        """Note that the next step will reach the last token of a prompt."""

    def share_outcome(self, step: str, error: Exception | None) -> Exception | None:
        """Return the error of a step that has just run. With ranks, it may be another rank's."""
        return error

    def may_repeat(self, step: str, is_undone: bool) -> bool:
        """Return whether to read a failed step again. No rank of a model may do so by itself."""
        return is_undone and not is_a_rank()


prefill_owner = Scoped[PrefillOwner]()


class _UndoneError(Exception):
    """The cache is as it was before the model's call, and the step is to be made again."""


class _Steps:
    """Sizes and runs the steps of one prefill."""

    def __init__(self, model: Any, fix_id: str) -> None:
        self._model = model
        self._fix_id = fix_id
        self._owner = prefill_owner.get() or PrefillOwner()
        self._limits = step_limits_of(model)
        self._recovery = Recovery()
        # The size of the first step that failed at the present position, or 0.
        self._failed_size = 0

    def allowed(self, cache: Cache, count: int) -> int:
        """Return how many of `count` tokens the next step may read."""
        known = self._limits.allowed(position_of(cache), count)
        step = min(known, self._recovery.step or count, self._owner.largest_step() or count)
        # A padded batch cannot read one token by itself.
        return step - 1 if step + 1 == count else step

    def run(self, inputs: Any, options: dict[str, Any]) -> Any:
        """Call the model and evaluate its cache, or raise `_UndoneError`."""
        count = inputs.shape[1]
        position = position_of(options["cache"])
        if self._is_too_short_to_guard(position, count):
            return self._model(inputs, **options)
        # Whatever a failed step was the first to evaluate is lost, such as an image's features.
        own_arrays = _own_arrays(self._model)
        mx.eval(arrays_in([inputs, _values_in(options), _values_in(own_arrays)]))
        rollback = Rollback(options["cache"], count)
        output = None
        error = None
        try:
            output = self._model(inputs, **options)
            rollback.evaluate()
        except Exception as raised:
            if not kind_of(raised).is_of_the_device:
                raise
            log_failure("reading a prompt", raised)
            error = raised.with_traceback(None)  # its frames hold the step's memory
        error = self._owner.share_outcome(f"{count} tokens at {position}", error)
        if error is None:
            count_step()
            self._limits.guarded_up_to = position + count
            self._remember(position)
            return output
        del output
        for name in _own_arrays(self._model):
            setattr(self._model, name, own_arrays.get(name))
        self._recover(error, rollback.undo(), position, count)
        raise _UndoneError

    def _is_too_short_to_guard(self, position: int, count: int) -> bool:
        """Return whether a step runs unguarded. A guard copies the cache, which slows a short turn.

        If such a step fails, its request starts again from the stored cache. The short end of
        a long prefill has no such cache, so it is guarded like the steps before it.
        """
        if position == self._limits.guarded_up_to:
            return False
        is_limited = self._recovery.step or self._owner.largest_step() or self._limits
        return count < _SHORT_STEP and position >= _LONG_CACHE and not is_limited

    def _recover(self, error: Exception, is_undone: bool, position: int, count: int) -> None:
        """Prepare to read a failed step again, or raise if that is not to be tried."""
        kind = kind_of(error)
        settle_device()
        self._failed_size = self._failed_size or count
        could_be_cut = count <= (self._recovery.step or count)
        goes_on = could_be_cut and self._recovery.goes_on_after(kind, count)
        if not self._owner.may_repeat(f"a {kind.value} at token {position}", is_undone):
            self._remember(position)
            raise error
        if not goes_on:
            raise StepsExhaustedError(message_of(error))
        if kind is Kind.OUT_OF_MEMORY:
            self._owner.make_room(keep_own=self._recovery.keeps_own_cache)
            mx.clear_cache()
        elif kind is Kind.INTERRUPTED:
            time.sleep(_SECONDS_AFTER_A_RESET)
        step = self._recovery.step or count
        note = f"went on from token {position} in steps of {step} after a {kind.value}"
        record(self._fix_id, "retried", note)

    def _remember(self, position: int) -> None:
        """Keep any smaller step as the model's limit, and start afresh for the next position."""
        if self._recovery.step is not None:
            self._limits.lower(position, self._failed_size, self._recovery.step)
        self._recovery = Recovery()
        self._failed_size = 0


def _values_in(options: dict[str, Any]) -> list[Any]:
    """Return the values of nested dicts as nested lists."""
    return [_values_in(each) if type(each) is dict else each for each in options.values()]


def _own_arrays(model: Any) -> dict[str, Any]:
    """Return the arrays that a model holds itself. Some keep a prompt's positions there."""
    items = model.items() if isinstance(model, dict) else ()
    return {name: value for name, value in items if isinstance(value, mx.array)}


class StandIn(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A model whose calls go to `call`. Upstream can still read the model's own signature."""

    def __init__(self, model: Any, call: Callable[..., Any]) -> None:
        super().__init__(model)
        self._self_call = wraps(model.__call__)(call)

    @property
    def __call__(self) -> Callable[..., Any]:
        return self._self_call


def cut_embeddings(options: dict[str, Any], start: int, end: int) -> dict[str, Any]:
    """Return the arguments of a model's call with only a part of any input embeddings."""
    cut = dict(options)
    for name in ("input_embeddings", "inputs_embeds"):
        if options.get(name) is not None:
            cut[name] = options[name][:, start:end]
    return cut


def in_safe_steps(
    model: Any, fix_id: str, prompt_length: float = math.inf, cut: Cut = cut_embeddings
) -> Any:
    """Stand in for a model in a loop that reads a prompt and uses none of its logits.

    The call that reaches the prompt's last token, and all later ones, are left as they are.
    """
    if type(model) is StandIn and prompt_length == math.inf:
        return model
    unread = prompt_length

    def call(inputs: Any, *others: Any, **options: Any) -> Any:
        nonlocal unread
        total = inputs.shape[1]
        cache = options.get("cache")
        owner = prefill_owner.get()
        if owner and cache and 0 < unread <= total:
            owner.note_prompt_read(cache)
        unread -= total
        if unread <= 0 or total < 2 or others or not cache:
            return model(inputs, *others, **options)
        steps = _Steps(model, fix_id)
        done = 0
        while done < total:
            end = done + steps.allowed(cache, total - done)
            with suppress(_UndoneError):
                output = steps.run(inputs[:, done:end], cut(options, done, end))
                done = end
            if done < total:
                output = None
                mx.clear_cache()
        return output

    return StandIn(model, call)


def with_safe_step(proceed: Proceed[T], batch: Any, fix_id: str, *, is_last: bool = False) -> T:
    """Run a method of a batch of prompts that cuts the next step out of its inputs by itself.

    That is `prompt_step`, or if it `is_last`, the method that reads all that is left.
    """
    model = batch.model
    steps = _Steps(model, fix_id)
    size = batch.prefill_step_size
    # The size of the latest step that was sent back as too large, or 0.
    refused = 0

    def call(inputs: Any, **options: Any) -> Any:
        nonlocal size, refused
        batch.model = model  # the batch hands it on
        count = inputs.shape[1]
        if count < 2:
            return model(inputs, **options)
        allowed = steps.allowed(options["cache"], count)
        # A step that comes again at the same size cannot be cut, as where it holds an image.
        if size and allowed < count and count != refused:
            size = allowed
            refused = count
            raise _UndoneError
        return steps.run(inputs, options)

    while True:
        with suppress(_UndoneError), temporarily(batch, "prefill_step_size", size):
            while is_last and refused and batch.needs_processing():
                batch.prompt_step()
            with temporarily(batch, "model", StandIn(model, call)):
                return proceed()
