"""After any exception in the generation loop, the server and the other requests go on."""

import threading
import time
from typing import Any

from fixserve import ApiError, Fix, Seam, Wrap, record
from fixserve.events import logger
from fixserve_patches.mlx_lm import replies
from fixserve_patches.mlx_lm.peers import leave
from fixserve_patches.mlx_lm.recovery.health import NOT_LOADED
from fixserve_patches.mlx_lm.recovery.ranks import Follower, Leader, until_all_stop
from fixserve_patches.mlx_lm.recovery.scheduler import Scheduler
from fixserve_patches.mlx_lm.recovery.ticket import ID, Ticket
from fixserve_patches.mlx_lm.rows import around_insert
from fixserve_patches.mlx_lm.upstream import (
    GENERATE,
    HANDLER,
    RESPONDER,
    SERVER,
    Wrapped,
    issue,
    on_store,
)
from fixserve_patches.mlx_shared.failure import Failure

__all__ = ["FIX", "ID", "report_progress"]

_RESTART_PAUSE_SECONDS = 0.05


class _ThisThread(threading.local):
    scheduler: Scheduler | None = None
    handling = False
    context: Any = None


_thread = _ThisThread()


def _admitted() -> Ticket | None:
    return _thread.scheduler.admitted if _thread.scheduler else None


def report_progress(done: int, total: int) -> None:
    """Keep the stream of the request that is being set up alive."""
    if ticket := _admitted():
        ticket.put((done, total))


def _run_loop(wrapped: Wrapped, responder: Any, /) -> None:
    kind = (Follower if responder._rank else Leader) if responder._is_distributed else Scheduler
    _thread.scheduler = responder.fixserve_scheduler = scheduler = kind(responder)
    while True:
        try:
            wrapped()
            return
        except BaseException as error:  # the tokenizer's Rust panics are no Exception
            if not scheduler.started:
                raise
            failure = Failure.of(error, ID)
        if responder._stop:
            return
        scheduler.recover(failure)
        time.sleep(_RESTART_PAUSE_SECONDS)


def _load_default(wrapped: Wrapped, provider: Any, /) -> None:
    if _thread.scheduler is None:
        wrapped()
    elif not _thread.scheduler.started:  # a restart must keep the model that is in use
        try:
            wrapped()
        except Exception as error:
            problem = f"{NOT_LOADED}: {type(error).__name__}: {error}"
            if provider.is_distributed:
                leave(f"{problem}. Check --model", status=1)
            _thread.scheduler.health.problem = problem
            logger.error("fixserve: %s. Check --model.", problem)


def _next_request(wrapped: Wrapped, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _thread.scheduler is None:
        return wrapped(*args, **kwargs)
    return _thread.scheduler.next_request(lambda: wrapped(*args, **kwargs))


def _new_generator(wrapped: Wrapped, generator: Any, /, *args: Any, **kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    if _thread.scheduler is not None:
        _thread.scheduler.use_generator(generator)


def _insert(wrapped: Wrapped, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    uids = wrapped(*args, **kwargs)
    if ticket := _admitted():
        ticket.uid = uids[0]
    return uids


def _stream_generate(wrapped: Wrapped, _: None, /, *args: Any, **kwargs: Any) -> Any:
    if (ticket := _admitted()) and ticket.prefill_step:
        kwargs["prefill_step_size"] = ticket.prefill_step
    steps = wrapped(*args, **kwargs)
    if ticket and ticket.in_lockstep and _thread.scheduler:
        return until_all_stop(steps, _thread.scheduler.responder, ticket)
    return steps


def _fetch(wrapped: Wrapped, _: Any, /, model: Any, tokens: Any) -> Any:
    ticket = _admitted()
    return (None, tokens) if ticket and ticket.cold else wrapped(model, tokens)


def _make_processors(wrapped: Wrapped, _: None, /, *args: Any, **kwargs: Any) -> Any:
    processors = wrapped(*args, **kwargs)
    replay = ticket.replay_processor() if (ticket := _admitted()) else None
    return [*processors, replay] if replay else processors


def _generate(wrapped: Wrapped, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _thread.handling:
        return wrapped(*args, **kwargs)
    try:
        _thread.context, responses = wrapped(*args, **kwargs)
    except ApiError:
        raise
    except Exception as error:
        raise _refusal(error) from None
    return _thread.context, responses


def _handle_completion(wrapped: Wrapped, _: Any, /, *args: Any, **kwargs: Any) -> None:
    _thread.handling = True
    try:
        wrapped(*args, **kwargs)
    except ConnectionError:
        logger.info("fixserve: the client left")
    except ApiError:
        raise
    except Exception as error:
        raise _refusal(error) from None
    finally:
        _thread.handling = False
        # Older releases go on generating for a client that has left.
        if (context := vars(_thread).pop("context", None)) is not None:
            context.stop()


def _refusal(error: Exception) -> ApiError:
    failure = Failure.of(error, ID)
    record(ID, "refused", f"one request after a {failure.kind}")
    return failure.as_api_error()


def _health_check(wrapped: Wrapped, handler: Any, /) -> None:
    responder = handler.response_generator
    scheduler = getattr(responder, "fixserve_scheduler", None)
    if not responder._generation_thread.is_alive():
        replies.send_json(handler, 503, {"status": "unavailable"})
    elif scheduler and (problem := scheduler.health.problem):
        replies.send_json(handler, 503, {"status": "unavailable", "reason": problem})
    else:
        wrapped()


FIX = Fix(
    id=ID,
    symptom="One exception while generating ends the server for everybody.",
    remedy=(
        "Restarts the loop and resumes each interrupted request where it stopped. A request that "
        "fails alone gets an error. On out-of-memory it empties the prompt cache and retries "
        "in smaller steps. /health reports whether the model can generate."
    ),
    links=(issue(1505), issue(1909), issue(1672)),
    seams=(Seam(f"{SERVER}:GenerationContext.stop"), Seam(f"{HANDLER}._set_cors_headers")),
    wraps=(
        Wrap(f"{RESPONDER}._generate", _run_loop),
        Wrap(f"{RESPONDER}._next_request", _next_request),
        Wrap(f"{RESPONDER}.generate", _generate),
        Wrap(f"{SERVER}:ModelProvider.load_default", _load_default, versions=">=0.31.3"),
        Wrap(f"{SERVER}:_make_logits_processors", _make_processors),
        Wrap(f"{GENERATE}:BatchGenerator.__init__", _new_generator),
        Wrap(f"{GENERATE}:stream_generate", _stream_generate),
        *around_insert(_insert),
        *on_store("fetch_nearest_cache", _fetch),
        Wrap(f"{HANDLER}.handle_completion", _handle_completion),
        Wrap(f"{HANDLER}.handle_health_check", _health_check),
    ),
)
