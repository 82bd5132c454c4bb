"""After a task, a template drops the model's reasoning, and the user waits as it is read again.

Reads the conversation as it will be with the next message, while the server is idle.
"""

from contextlib import suppress
from typing import Any

from fixserve import ModuleFix, Proceed, current_exchange, temporarily
from fixserve.errors import NoRoomYetError, RequestError
from fixserve_patches.mlx_vlm.adapter import eviction, generation, prompt_queue, server, upstream
from fixserve_patches.mlx_vlm.state import (
    ReadAhead,
    generation_state,
    model_state,
    share_model_state,
)
from fixserve_patches.shared.checkpoints.tokens import common_length, length, pack, unpack
from fixserve_patches.shared.own_caches import has_others_than
from fixserve_patches.shared.pacing import Pace
from fixserve_patches.shared.read_ahead import (
    NEXT_MESSAGE,
    READ_AHEAD,
    SMALLEST_STEP,
    STEP_SECONDS,
    WORTH_READING,
)
from fixserve_patches.shared.recent_prompts import nearest_to, note_read_ahead

FIX = ModuleFix(
    __name__,
    serving=True,
    affects=upstream.WITH_ADMISSION,
    layers=("fixserve_patches.gateway.read_ahead:ReadAhead", f"{__name__}.layer:AsAStream"),
    # One makes its steps short, and the other keeps what it has read when it is stopped.
    requires=("mlx-vlm.fair-prefill", "mlx-vlm.abandoned-requests"),
    seams=(
        *server.LOADED,
        server.CACHE_MODE,
        *server.EMPTY_REPLY,
        *server.QUEUED_REQUEST,
        *prompt_queue.SEAMS,
        *eviction.SEAMS,
        *eviction.MAKING_WAY,
    ),
)


class _NotWorthReadingError(Exception):
    """Ends a read-ahead that the generation thread has turned down."""


@FIX.around(server.submitting)
def _read_and_end(proceed: Proceed[Any], owner: Any, /, prompt: str, args: Any = None) -> object:
    exchange = current_exchange()
    if exchange is None or not exchange.request.body.get(READ_AHEAD):
        return proceed()
    # The user's own words may merge with the space before them. The last token is never stored.
    text = prompt.rpartition(NEXT_MESSAGE)[0].rstrip()
    can_store = owner.apc_manager is not None and owner.draft_model is None
    reading = ReadAhead(Pace(STEP_SECONDS, SMALLEST_STEP), exchange.is_alone)
    if text and can_store and exchange.is_alone() and not upstream.has_ranks():
        generation_state(args).reads_ahead = True
        is_turned_down = suppress(_NotWorthReadingError, NoRoomYetError, RequestError)
        with temporarily(share_model_state(owner), "read_ahead", reading), is_turned_down:
            _, reply = proceed(prompt=text)
            reading.cancel = reply.close
            list(reply)
        exchange.error = None
    if count := reading.read - reading.cached:
        note_read_ahead(pack(reading.tokens[: reading.read]), count)
        FIX.record("repaired", f"read {count} tokens of the next turn")
    return server.empty_reply()  # the server would log an error as a failure of its own


@FIX.after(server.receiving)
def _drop_if_useless(result: tuple[list[Any], bool], owner: Any, /) -> object:
    if model_state(owner).read_ahead is None:
        return None
    arrivals, is_stopping = result
    kept = []
    for request in arrivals:
        if generation_state(request.args).reads_ahead and not _may_read(owner, request):
            request.fail(_NotWorthReadingError())
        else:
            kept.append(request)
    return kept, is_stopping


def _may_read(owner: Any, request: Any) -> bool:
    """Return whether there is enough to read, it can be stopped, and no other cache would go."""
    input_ids = request.raw_inputs["input_ids"]
    tokens = pack(input_ids.reshape(-1).tolist())
    earlier = nearest_to(tokens)
    shared = common_length(earlier, tokens)
    unread = length(tokens) - shared
    if unread < WORTH_READING or not prompt_queue.is_read_in_steps(owner.model, input_ids):
        return False
    manager = owner.apc_manager
    # There are few places for whole states. A prefill takes them all, unless the model is cached in
    # blocks. Then it takes one, if it is stopped.
    is_in_blocks = owner.apc_mode == "block"
    states = eviction.next_to_be_lost(manager) if is_in_blocks else eviction.stored_states(manager)
    if has_others_than(tokens, [earlier, *states]):
        return False
    budget = model_state(owner).budget
    if budget and is_in_blocks and not budget.has_room_for(unread):
        return False
    return eviction.make_way(manager, unpack(earlier), request.apc_semantic_hash, shared, unread)


@FIX.before(server.cancelling)
def _stop_for_a_request(owner: Any, /) -> None:
    reading = model_state(owner).read_ahead
    if reading and reading.cancel and not reading.is_alone():
        reading.cancel()


@FIX.after(generation.prefilling)
def _note_progress(result: object, batch: Any, /) -> None:
    reading = model_state(batch.model).read_ahead
    if reading and reading.is_alone():
        for row in prompt_queue.rows_of(batch):
            reading.tokens = row.prompt.tokens
            reading.cached = row.cached
            reading.read = row.read
