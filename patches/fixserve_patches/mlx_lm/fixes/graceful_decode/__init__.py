"""After any exception in the generation loop, the server and the other requests go on."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from fixserve import ApiError, Fix, record
from fixserve.events import logger
from fixserve_patches.features.mlx.adapter.core import Processor
from fixserve_patches.features.mlx.failure import Failure
from fixserve_patches.features.upstream import Scoped, Wrapped
from fixserve_patches.mlx_lm.adapter import generation, peers, rows, server, types
from fixserve_patches.mlx_lm.adapter.http import ADAPTER
from fixserve_patches.mlx_lm.adapter.upstream import HANDLER, SERVER, issue
from fixserve_patches.mlx_lm.fixes.graceful_decode.health import NOT_LOADED
from fixserve_patches.mlx_lm.fixes.graceful_decode.ranks import Follower, Leader, until_all_stop
from fixserve_patches.mlx_lm.fixes.graceful_decode.retryable_request import ID, RetryableRequest
from fixserve_patches.mlx_lm.fixes.graceful_decode.scheduler import Scheduler

_RESTART_PAUSE_SECONDS = 0.05

_scheduler = Scoped[Scheduler]()
# In a handler's thread: the contexts of the replies that it has asked for.
_contexts = Scoped[list[types.GenerationContext]]()


def _admitted() -> RetryableRequest | None:
    return scheduler.admitted if (scheduler := _scheduler.get()) else None


def _run_loop(wrapped: Wrapped[None], owner: types.ResponseGenerator, /) -> None:
    rank = peers.rank_of(owner)
    scheduler = Scheduler(owner) if rank is None else Follower(owner) if rank else Leader(owner)
    vars(owner)["fixserve_scheduler"] = scheduler
    with _scheduler.set(scheduler):
        while True:
            try:
                return wrapped()
            except BaseException as error:  # the tokenizer's Rust panics are no Exception
                if not scheduler.started:
                    raise
                failure = Failure.of(error, ID)
            if server.is_stopping(owner):
                return None
            scheduler.recover(failure)
            time.sleep(_RESTART_PAUSE_SECONDS)


def _load_default(wrapped: Wrapped[None], provider: types.ModelProvider, /) -> None:
    if (scheduler := _scheduler.get()) is None:
        wrapped()
    elif not scheduler.started:  # a restart must keep the model that is in use
        try:
            wrapped()
        except Exception as error:
            problem = f"{NOT_LOADED}: {type(error).__name__}: {error}"
            if provider.is_distributed:
                peers.leave(f"{problem}. Check --model", status=1)
            scheduler.health.problem = problem
            logger.error("fixserve: %s. Check --model.", problem)


def _receive(
    wrapped: Wrapped[types.QueuedRequest | None], _: object, /, *args: object, **kw: object
) -> object:
    receive = partial(wrapped, *args, **kw)
    return scheduler.next_request(receive) if (scheduler := _scheduler.get()) else receive()


def _take_up(job: server.Job) -> None:
    if request := _admitted():
        request.job = job
        job.cold |= request.cold
        job.report_progress = lambda done, total: request.put((done, total))


def _new_generator(
    wrapped: Wrapped[None], generator: types.BatchGenerator, /, *args: object, **kwargs: object
) -> None:
    wrapped(*args, **kwargs)
    if scheduler := _scheduler.get():
        scheduler.use_generator(generator)


def _enter(row: rows.Row) -> None:
    if request := _admitted():
        row.on_entry.append(partial(setattr, request, "uid"))


def _stream_generate(wrapped: Wrapped[Any], _: None, /, *args: object, **kwargs: object) -> object:
    if (request := _admitted()) and request.prefill_step:
        kwargs["prefill_step_size"] = request.prefill_step
    steps = wrapped(*args, **kwargs)
    if request and request.in_lockstep and request.job:
        return until_all_stop(steps, request.job.server, request)
    return steps


def _add_replay(wrapped: Wrapped[list[Processor]], _: None, /, args: object) -> list[Processor]:
    replay = request.replay_processor() if (request := _admitted()) else None
    return [*wrapped(args), replay] if replay else wrapped(args)


def _submit(
    wrapped: Wrapped[tuple[types.GenerationContext, object]],
    _: object,
    /,
    *args: object,
    **kw: object,
) -> object:
    if (contexts := _contexts.get()) is None:
        return wrapped(*args, **kw)
    with _failing_alone():
        submitted = wrapped(*args, **kw)
    contexts.append(submitted[0])
    return submitted


def _handle(wrapped: Wrapped[None], _: object, /, *args: object, **kwargs: object) -> None:
    with _contexts.set([]) as contexts, _failing_alone():
        try:
            wrapped(*args, **kwargs)
        except ConnectionError:
            logger.info("fixserve: the client left")
        finally:
            for context in contexts:  # older releases go on generating for a client that has left
                context.stop()


@contextmanager
def _failing_alone() -> Iterator[None]:
    try:
        yield
    except ApiError:
        raise
    except Exception as error:
        failure = Failure.of(error, ID)
        record(ID, "refused", f"one request after a {failure.kind}")
        raise failure.as_api_error() from None


def _health_check(wrapped: Wrapped[None], handler: Any, /) -> None:
    scheduler: Scheduler | None = getattr(handler.response_generator, "fixserve_scheduler", None)
    answer = {"status": "unavailable"}
    if server.is_generating(handler.response_generator):
        if not (scheduler and (problem := scheduler.health.problem)):
            return wrapped()
        answer["reason"] = problem
    return ADAPTER.send(handler, 503, json.dumps(answer).encode())


FIX = Fix(
    id=ID,
    symptom="One exception while generating ends the server for everybody.",
    remedy=(
        "Restarts the loop and resumes each interrupted request where it stopped. A request that "
        "fails alone gets an error. On out-of-memory it empties the prompt cache and retries "
        "in smaller steps. /health reports whether the model can generate."
    ),
    links=(issue(1505), issue(1909), issue(1672)),
    seams=(*server.THREAD, *server.STOPPING, *server.CORS, *peers.RANKS),
    wraps=(
        server.handling(_handle),
        server.submitting(_submit),
        server.generation_loop(_run_loop),
        server.receiving(_receive),
        server.taken_up(_take_up),
        server.making_processors(_add_replay),
        generation.making_generator(_new_generator),
        generation.streaming(_stream_generate),
        rows.entering(_enter),
        SERVER.on(">=0.31.3").wrap("ModelProvider.load_default", _load_default),
        HANDLER.wrap("handle_health_check", _health_check),
    ),
)
