"""A reply runs on after its client has left, unless it is sending text. A cut prefill is lost.

Stops that request, also in a tool call, and keeps what has been read of its prompt for the retry.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

from fixserve import Exchange, ModuleFix, Proceed, attached, current_exchange
from fixserve.errors import ClientLeftError
from fixserve_patches.mlx_lm.adapter import generation, history, rows, server, types, upstream

FIX = ModuleFix(
    __name__, requires=("mlx-lm.graceful-decode",), seams=generation.ROWS, wraps=[server.with_job]
)

_SECONDS_BETWEEN_LOOKS = 0.1


@FIX.before(server.handling)
def _note_handler(handler: object, /) -> None:
    if exchange := current_exchange():
        attached(exchange, "handler", lambda: handler)


def _has_left(exchange: Exchange) -> bool:
    """Return whether nobody reads the reply any more."""
    if not exchange.has_left():
        return False
    handler: Any = attached(exchange, "handler", lambda: None)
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
def _submit(
    proceed: Proceed[types.Submitted], /, progress_callback: Callable[..., object] | None = None
) -> object:
    if (exchange := current_exchange()) is None:
        return proceed()
    looked_at = time.monotonic()

    def look() -> None:
        nonlocal looked_at
        if time.monotonic() - looked_at > _SECONDS_BETWEEN_LOOKS:
            looked_at = time.monotonic()
            if _has_left(exchange):
                FIX.record("repaired", "stopped a request whose client has left")
                raise ClientLeftError

    def on_progress(*progress: int) -> None:
        look()
        if progress_callback:
            progress_callback(*progress)

    def watched(responses: Iterator[types.Response]) -> Iterator[types.Response]:
        for response in responses:
            look()
            yield response

    context, responses = proceed(progress_callback=on_progress)
    return context, watched(responses)


def _prompts(generator: types.BatchGenerator) -> dict[int, list[int]]:
    return attached(generator, "prompts", dict)


@FIX.at(rows.entering)
def _enter(row: rows.Row) -> None:
    if job := server.current_job():
        known = _prompts(row.generator)
        for uid in known.keys() - generation.uids_in(row.generator):
            del known[uid]
        row.on_entry.append(lambda uid: known.update({uid: job.prompt}))


@FIX.before(generation.removing)
def _keep_prefill(generator: types.BatchGenerator, /, uids: list[int]) -> None:
    if (job := server.current_job()) is None:
        return
    for uid in uids:
        prompt = _prompts(generator).pop(uid, None)
        if not (prompt and (cache := generation.cache_of(generator, uid))):
            continue
        if not (held := len(history.recall_tokens(cache) or ()) or history.length_of(cache)):
            continue
        excess = max(held - len(prompt) + 1, 0)
        if not excess or upstream.caches.trim_prompt_cache(cache, excess) == excess:
            job.server.prompt_cache.insert_cache(
                job.provider.model_key, prompt[: held - excess], cache
            )
            FIX.record("repaired", f"kept {held - excess} tokens of a request that was left")
