"""A reply runs on after its client has left, unless it is sending text. A cut prefill is lost.

Stops that request, also in a tool call, and keeps what has been read of its prompt for the retry.
"""

import time
from collections.abc import Callable, Iterator

from fixserve import Exchange, ModuleFix, Proceed, current_exchange
from fixserve.errors import ClientLeftError
from fixserve_patches.mlx.adapter.core import Cache
from fixserve_patches.mlx_lm.adapter import generation, history, rows, server, types, upstream
from fixserve_patches.mlx_lm.adapter.state import batch_state, request_state

FIX = ModuleFix(
    __name__, requires=("mlx-lm.graceful-decode",), seams=generation.ROWS, wraps=[server.with_job]
)

_SECONDS_BETWEEN_CHECKS = 0.1


@FIX.before(server.handling)
def _note_handler(handler: object, /) -> None:
    if exchange := current_exchange():
        request_state(exchange).handler = handler


def _has_left(exchange: Exchange) -> bool:
    """Return whether nobody reads the reply any more."""
    if not exchange.has_left():
        return False
    handler = request_state(exchange).handler
    if handler is None or not exchange.request.streams:
        return True
    # A client may close only its sending side and read on. A write tells the two apart.
    try:
        handler.wfile.write(b": keepalive\n\n")
        handler.wfile.flush()
    except OSError:
        return True
    return False


@FIX.around(server.submitting)
def _watch_client(
    proceed: Proceed[types.Submitted], /, progress_callback: Callable[..., object] | None = None
) -> object:
    """Check that the client is still there, as its prefill advances and its tokens arrive."""
    exchange = current_exchange()
    if exchange is None:
        return proceed()
    checked_at = time.monotonic()

    def check_client() -> None:
        nonlocal checked_at
        if time.monotonic() - checked_at > _SECONDS_BETWEEN_CHECKS:
            checked_at = time.monotonic()
            if _has_left(exchange):
                FIX.record("repaired", "stopped a request whose client has left")
                raise ClientLeftError

    def on_progress(*progress: int) -> None:
        check_client()
        if progress_callback:
            progress_callback(*progress)

    def watched(responses: Iterator[types.Response]) -> Iterator[types.Response]:
        for response in responses:
            check_client()
            yield response

    context, responses = proceed(progress_callback=on_progress)
    return context, watched(responses)


@FIX.at(rows.entering)
def _note_prompt(row: rows.Row) -> None:
    """Remember the prompt of a new row, and forget those of the rows that have finished."""
    job = server.current_job()
    if job is None:
        return
    prompts = batch_state(row.generator).prompts
    for uid in prompts.keys() - generation.uids_in(row.generator):
        del prompts[uid]

    def remember(uid: int) -> None:
        prompts[uid] = job.prompt

    row.on_entry.append(remember)


@FIX.before(generation.removing)
def _keep_prefills(generator: types.BatchGenerator, /, uids: list[int]) -> None:
    job = server.current_job()
    if job is None:
        return
    for uid in uids:
        prompt = batch_state(generator).prompts.pop(uid, None)
        if not prompt:
            continue
        cache = generation.cache_of(generator, uid)
        if cache:
            _store_prefix(job, prompt, cache)


def _store_prefix(job: server.Job, prompt: list[int], cache: Cache) -> None:
    """Store what a cache holds of the prompt, without the last token, which a retry must run."""
    held = len(history.recall_tokens(cache) or ()) or history.length_of(cache)
    if not held:
        return
    kept = min(held, len(prompt) - 1)
    excess = held - kept
    if excess and upstream.caches.trim_prompt_cache(cache, excess) != excess:
        return
    job.server.prompt_cache.insert_cache(job.provider.model_key, prompt[:kept], cache)
    FIX.record("repaired", f"kept {kept} tokens of a request that was left")
