"""After a task, a template drops the model's reasoning, and the user waits as it is read again.

Reads the conversation as it will be with the next message, while the server is idle.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from fixserve import Exchange, ModuleFix, Proceed, Scoped, current_exchange
from fixserve_patches.gateway.catalog import READ_AHEAD_LAYERS
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.context_state import CONTEXT_STATE, memory_of
from fixserve_patches.llama_cpp.adapter.upstream import Llama
from fixserve_patches.llama_cpp.state import loaded_model_of
from fixserve_patches.shared.checkpoints.tokens import common_length, pack
from fixserve_patches.shared.messages_extras import CountedError
from fixserve_patches.shared.own_caches import has_others_than
from fixserve_patches.shared.pacing import Pace
from fixserve_patches.shared.read_ahead import (
    READ_AHEAD,
    SMALLEST_STEP,
    STEP_SECONDS,
    WORTH_READING,
    up_to_the_next_message,
)
from fixserve_patches.shared.recent_prompts import note_read_ahead

FIX = ModuleFix(
    __name__,
    serving=True,
    layers=READ_AHEAD_LAYERS,
    requires=("llama-cpp.graceful-decode",),
    seams=CONTEXT_STATE,
)


class _StopReadingError(Exception):
    """Ends a read-ahead before its next step, or before it would write a reply."""


@dataclass
class _Reading:
    """A read-ahead that is running, and has read `count` tokens."""

    is_alone: Callable[[], bool]
    pace: Pace
    count: int = 0


_reading = Scoped[_Reading]()


def _read_ahead_exchange() -> Exchange | None:
    exchange = current_exchange()
    return exchange if exchange and exchange.request.body.get(READ_AHEAD) else None


def _end(exchange: Exchange, count: int) -> NoReturn:
    exchange.error = CountedError(count)
    raise exchange.error


@FIX.before(upstream.chatting)
def _leave_handlers_alone(llama: Llama, /) -> None:
    """Read nothing through a chat handler, which may read all of a prompt itself in one go."""
    if llama.chat_handler is not None and (exchange := _read_ahead_exchange()):
        _end(exchange, 0)


@FIX.around(upstream.completing)
def _read_and_end(proceed: Proceed[Any], llama: Llama, /, prompt: Any) -> Iterator[object]:
    exchange = _read_ahead_exchange()
    if exchange is None:
        yield from proceed()
        return

    def decode(part: list[int]) -> str:
        return llama.detokenize(part, special=True).decode(errors="replace")

    tokens = up_to_the_next_message(prompt, decode) if isinstance(prompt, list) else []
    packed = pack(tokens)
    unread = len(tokens) - common_length(upstream.packed_tokens(llama), packed)
    reading = _Reading(exchange.is_alone, Pace(STEP_SECONDS, SMALLEST_STEP))
    if unread >= WORTH_READING and exchange.is_alone() and _has_room(llama, packed):
        with _reading.set(reading), suppress(_StopReadingError):
            list(proceed(prompt=tokens))
    if reading.count:
        note_read_ahead(upstream.packed_tokens(llama), reading.count)
        FIX.record("repaired", f"read {reading.count} tokens of the next turn")
    _end(exchange, reading.count)


def _has_room(llama: Llama, tokens: bytes) -> bool:
    """Return whether the checkpoints would take nothing from another conversation.

    The context's own conversation may be copied out, and get as many checkpoints again.
    """
    store = loaded_model_of(llama).checkpoint_store
    if store is None or not has_others_than(tokens, store.tokens):
        return True
    return 2 * store.nbytes + memory_of(llama).whole_size() <= store.budget


@FIX.around(upstream.evaluating)
def _read_in_steps(proceed: Proceed[None], llama: Llama, /, tokens: Sequence[int]) -> None:
    reading = _reading.get()
    if reading is None:
        proceed()
        return
    done = 0
    while done < len(tokens):
        if not reading.is_alone():
            raise _StopReadingError
        step = tokens[done : done + min(reading.pace.step, llama.n_batch)]
        began = time.monotonic()
        proceed(tokens=step)
        reading.pace.note(len(step), time.monotonic() - began)
        reading.count += len(step)
        done += len(step)


@FIX.before(upstream.sampling)
def _write_no_reply() -> None:
    if _reading.get():
        raise _StopReadingError
