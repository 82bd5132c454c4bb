"""One exception while generating ends the server for everybody.

Restarts the loop and resumes each interrupted request where it stopped. A request that fails alone
gets an error. After Metal's watchdog or a lack of memory a prefill goes on from its last good step,
in smaller ones. /health reports whether the model can generate.
"""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from fixserve import ApiError, Changes, ModuleFix, Proceed, Scoped, temporarily
from fixserve.records import logger
from fixserve_patches.mlx.adapter.core import Array, Processor, Processors, mx
from fixserve_patches.mlx.cache_arrays import arrays_in
from fixserve_patches.mlx.failure import Failure
from fixserve_patches.mlx.prefill import in_safe_steps, prefill_owner
from fixserve_patches.mlx.processors import steering
from fixserve_patches.mlx_lm.adapter import (
    eviction,
    generation,
    http,
    peers,
    rows,
    server,
    store,
    types,
    upstream,
)
from fixserve_patches.mlx_lm.adapter.state import server_state
from fixserve_patches.mlx_lm.fixes.graceful_decode.health import NOT_LOADED
from fixserve_patches.mlx_lm.fixes.graceful_decode.ranks import Follower, Leader, until_all_stop
from fixserve_patches.mlx_lm.fixes.graceful_decode.retryable_request import RetryableRequest
from fixserve_patches.mlx_lm.fixes.graceful_decode.scheduler import Scheduler

_REPORTS = (upstream.issue(1505), upstream.issue(1909), upstream.issue(1672), upstream.issue(1087))
FIX = ModuleFix(__name__, links=_REPORTS, seams=(*server.LIFECYCLE, *peers.RANKS, *store.EVICTION))

_RESTART_PAUSE_SECONDS = 0.05
# This is where the tokens are in each of the tuples that a release without stages prefills.
_PROMPT = 1

_scheduler = Scoped[Scheduler]()
# In a handler's thread: the contexts of the replies that it has asked for.
_contexts = Scoped[list[types.GenerationContext]]()


def _admitted() -> RetryableRequest | None:
    """Return the request that the generation thread is setting up, or None in other threads."""
    scheduler = _scheduler.get()
    return scheduler.admitted if scheduler else None


def _new_scheduler(owner: types.ResponseGenerator) -> Scheduler:
    rank = peers.rank_of(owner)
    if rank is None:
        return Scheduler(owner)
    return Leader(owner) if rank == 0 else Follower(owner)


@FIX.around(server.generation_loop)
def _run_loop(proceed: Proceed[None], owner: types.ResponseGenerator, /) -> None:
    """Start the server's generation loop again after each failure."""
    scheduler = _new_scheduler(owner)
    server_state(owner).health_problem = lambda: scheduler.health.problem
    with _scheduler.set(scheduler), prefill_owner.set(scheduler):
        while True:
            try:
                return proceed()
            except BaseException as error:  # the tokenizer's Rust panics are no Exception
                if not scheduler.started:
                    raise
                failure = Failure.of(error, FIX.id)
            if server.is_stopping(owner):
                return None
            scheduler.recover(failure)
            time.sleep(_RESTART_PAUSE_SECONDS)


@FIX.around(server.loading_default)
def _load_default(proceed: Proceed[None], provider: types.ModelProvider, /) -> None:
    scheduler = _scheduler.get()
    if scheduler is None:
        proceed()
    elif not scheduler.started:  # a restart must keep the model that is in use
        try:
            proceed()
        except Exception as error:
            problem = f"{NOT_LOADED}: {type(error).__name__}: {error}"
            if provider.is_distributed:
                peers.leave(f"{problem}. Check --model", status=1)
            scheduler.health.problem = problem
            logger.error("fixserve: %s. Check --model.", problem)


@FIX.around(server.receiving)
def _receive(proceed: Proceed[types.QueuedRequest | None], /) -> object:
    scheduler = _scheduler.get()
    return scheduler.next_request(proceed) if scheduler else proceed()


@FIX.at(server.taken_up)
def _take_up(job: server.Job) -> None:
    if request := _admitted():
        request.job = job
        job.cold = job.cold or request.recovery.cold
        job.was_corrupt = request.recovery.was_corrupt
        job.report_progress = lambda done, total: request.put((done, total))


@FIX.at(store.found)
def _note_key(entry: store.Entry) -> None:
    if request := _admitted():
        request.key = list(entry.tokens)


@FIX.after(generation.making_generator)
def _new_generator(result: None, generator: types.BatchGenerator, /) -> None:
    if scheduler := _scheduler.get():
        scheduler.use_generator(generator)


@FIX.at(rows.entering)
def _enter(row: rows.Row) -> None:
    if request := _admitted():
        row.on_entry.append(partial(setattr, request, "uid"))


@FIX.around(generation.streaming)
def _stream_generate(proceed: Proceed[Any], /) -> object:
    request = _admitted()
    step = request.recovery.step if request else None
    steps = proceed(prefill_step_size=step) if step else proceed()
    if request and request.in_lockstep and request.job:
        return until_all_stop(steps, request.job.server, request)
    return steps


@FIX.around(generation.prefilling)
def _prefill(proceed: Proceed[None], batch: types.Batch, /, tokens: list[list[int]]) -> None:
    if not tokens:  # as in every round that only decodes
        return proceed()
    with temporarily(batch, "model", in_safe_steps(batch.model, FIX.id)):
        return proceed()


@FIX.around(generation.one_stage_prefill)
def _prefill_in_one_stage(
    proceed: Proceed[object], generator: types.BatchGenerator, /, prompts: list[Any]
) -> object:
    longest = max(len(prompt[_PROMPT]) for prompt in prompts)
    with temporarily(generator, "model", in_safe_steps(generator.model, FIX.id, longest)):
        return proceed()


@FIX.before(*generation.ALONE)
def _prefill_alone(prompt: Array, **given: Any) -> Changes:
    names = (name for name in ("model", "draft_model") if name in given)
    return {name: in_safe_steps(given[name], FIX.id, len(prompt)) for name in names}


@FIX.before(generation.extracting_row)
def _check_row(batch: types.Batch, /) -> None:
    """Raise any pending error of the device, since a row that it has struck must not be stored."""
    # The batch's own arrays show that too, without the memory of a copy beside them.
    mx.eval(arrays_in(generation.cache_in(batch)))


@FIX.at(store.stored)
def _check_entry(entry: store.Entry) -> None:
    """Forget an entry if an error strikes its copy, which is made once the store has room."""
    if entry.job is None:
        return
    try:
        mx.eval(arrays_in(entry.cache))
    except Exception:
        eviction.forget(entry.job.server.prompt_cache, entry.tokens)
        raise


@FIX.after(server.making_processors)
def _add_replay(result: list[Processor], /) -> Processors:
    """Add a processor that leaves no choice but the delivered tokens, while they last."""
    request = _admitted()
    if request is None or not request.delivered:
        return None
    return [*result, steering(request.delivered)]


@FIX.around(server.submitting)
def _submit(proceed: Proceed[tuple[types.GenerationContext, object]], /) -> object:
    contexts = _contexts.get()
    if contexts is None:
        return proceed()
    with _failing_alone():
        submitted = proceed()
    contexts.append(submitted[0])
    return submitted


@FIX.around(server.handling)
def _handle(proceed: Proceed[None], /) -> None:
    with _contexts.set([]) as contexts, _failing_alone():
        try:
            proceed()
        except ConnectionError:
            logger.info("fixserve: the client left")
        finally:
            for context in contexts:  # older releases go on generating for a client that has left
                context.stop()


@contextmanager
def _failing_alone() -> Iterator[None]:
    """Turn an exception in a handler's thread into an error for its client."""
    try:
        yield
    except ApiError:
        raise
    except Exception as error:
        failure = Failure.of(error, FIX.id)
        FIX.record("refused", f"one request after a {failure.cause}")
        raise failure.as_api_error() from None


@FIX.around(upstream.HANDLER.function("handle_health_check"))
def _health_check(proceed: Proceed[None], handler: Any, /) -> None:
    answer = {"status": "unavailable"}
    if server.thread_of(handler.response_generator).is_alive():
        problem = server_state(handler.response_generator).health_problem()
        if not problem:
            return proceed()
        answer["reason"] = problem
    return http.ADAPTER.send(handler, 503, json.dumps(answer).encode())
