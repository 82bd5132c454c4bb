"""When one request at a time is served, a failed one leaves a damaged cache for the next.

Drops that cache. NaN logits fail their request, in place of becoming text. After Metal's watchdog
or a lack of memory a prefill goes on from its last good step, in smaller ones, and a reply goes on
where it stopped.
"""

import math
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from threading import Event
from typing import Any

from fixserve import ModuleFix, Proceed, Scoped
from fixserve_patches.lm_studio.adapter import engine
from fixserve_patches.lm_studio.replay import ResultReplay, attempt
from fixserve_patches.mlx.adapter.core import Processor
from fixserve_patches.mlx.failure import BadTokenError, Failure
from fixserve_patches.mlx.prefill import PrefillOwner, in_safe_steps, prefill_owner
from fixserve_patches.mlx.processors import steering
from fixserve_patches.mlx.recovery import judge_alone, settle_device
from fixserve_patches.shared.retry import Kind

FIX = ModuleFix(__name__, seams=engine.SEQUENTIAL)


class _Request(ResultReplay):
    """A request that holds the kit's lock from its first attempt to its last.

    So no other request finds its damaged cache, and it can be cancelled between two attempts.
    """

    def __init__(self) -> None:
        super().__init__()
        self.held = ExitStack()
        self.cancel_event: Event | None = None


class _Prefill(PrefillOwner):
    """Bounds the steps of a request's prefill, and evicts earlier caches when memory runs out."""

    def __init__(self, wrapper: engine.CacheWrapper, request: _Request | None) -> None:
        self._wrapper = wrapper
        self._request = request

    def largest_step(self) -> int | None:
        return self._request.recovery.step if self._request else None

    def make_room(self, *, keep_own: bool) -> None:
        engine.make_room_in_sequential(self._wrapper, keep_own=keep_own)


# This is the request whose attempt is being set up, until that has its first result.
_starting = Scoped[_Request]()


@FIX.around(engine.one_at_a_time)
def _generate(proceed: Proceed[Any], /, model_kit: engine.SequentialKit) -> engine.Results:
    request = _Request()
    with request.held:
        while True:
            try:
                with closing(attempt(proceed, request, _starting)) as results:
                    for result in results:
                        _check_logprobs(result)
                        if request.take_result(result):
                            yield result
                return
            except Exception as error:
                failure = Failure.of(error, FIX.id)
                if not failure.kind.is_of_the_device:
                    _drop_live_cache(model_kit, failure)
                    raise
            _recover(model_kit, request, failure)


def _check_logprobs(result: engine.Result) -> None:
    if any(math.isnan(token.logprob) for token in result.tokens):
        raise BadTokenError(FIX.id, "log-probabilities that are not numbers", None)


def _recover(kit: engine.SequentialKit, request: _Request, failure: Failure) -> None:
    """Prepare the next attempt after an error of the device, or raise if there is to be none."""
    verdict = judge_alone(request, failure, engine.prefill_step_of(kit))
    if verdict.evicts_all_but is not None and kit.cache_wrapper is not None:
        keep_own = request in verdict.evicts_all_but
        engine.make_room_in_sequential(kit.cache_wrapper, keep_own=keep_own)
    _drop_live_cache(kit, failure)
    settle_device()
    if verdict.refused is not None:
        raise failure.as_api_error()


def _drop_live_cache(kit: engine.SequentialKit, failure: Failure) -> None:
    if kit.cache_wrapper is not None:
        engine.forget_live_cache(kit.cache_wrapper, and_others=failure.kind is Kind.CORRUPT)
    FIX.record("repaired", f"dropped the cache of a request after a {failure.cause}")


@FIX.around(engine.locking)
def _lock_once(proceed: Proceed[AbstractContextManager[Event]], /) -> AbstractContextManager[Event]:
    request = _starting.get()
    if request is None:
        return proceed()
    if request.cancel_event is None:
        request.cancel_event = request.held.enter_context(proceed())
    return nullcontext(request.cancel_event)


@FIX.after(engine.making_processors)
def _steer(result: list[Processor], /) -> None:
    request = _starting.get()
    if request is not None and request.delivered:
        result.append(steering(request.delivered))


@FIX.around(engine.prefilling_alone)
def _prefill(proceed: Proceed[None], wrapper: engine.CacheWrapper, /, model: object) -> None:
    with prefill_owner.set(_Prefill(wrapper, _starting.get())):
        proceed(model=in_safe_steps(model, FIX.id))
