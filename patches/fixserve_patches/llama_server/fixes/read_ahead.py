"""Has llama-server read a conversation's next turn in short parts, each a request of its own.

The server notices a closed connection only between batches, so one long request could not be
stopped in time.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fixserve import record
from fixserve.gateway.bodies import whole_body
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.journal.reporting import report
from fixserve_patches.gateway.read_ahead import ReadAhead, ReadAheadAttempt, Reading
from fixserve_patches.llama_server.adapter import router
from fixserve_patches.llama_server.adapter.held_state import held_state
from fixserve_patches.llama_server.adapter.instance import Instance, chosen_instance
from fixserve_patches.llama_server.adapter.prompts import ONLY_READ, whole_prompt_of
from fixserve_patches.llama_server.adapter.reader import Reader
from fixserve_patches.llama_server.adapter.setup import Setup
from fixserve_patches.llama_server.fixes.control_tokens.as_tokens import HAS_BREAKS, tokens_of
from fixserve_patches.shared.checkpoints.plan import PIECE
from fixserve_patches.shared.checkpoints.tokens import common_length, pack
from fixserve_patches.shared.pacing import Pace
from fixserve_patches.shared.read_ahead import (
    NEXT_MESSAGE,
    STEP_SECONDS,
    UNSURE_TOKENS,
    WORTH_READING,
)

_ROUTE = "/completion"
# These choose the model, the slot and the adapters.
_ALSO_FOR_A_PART = ("model", "id_slot", "lora")
# Each part leaves up to two checkpoints, and the server drops its oldest ones for them.
_CHECKPOINTS_FOR_EACH_PART = 4


@dataclass
class _Latest:
    """The messages after which a model has last read ahead, and how many tokens it has read."""

    messages: Sequence[object] = ()
    tokens: int = 0


class LlamaServerReadAhead(ReadAhead):
    """Reads ahead on each model that reuses its prompts."""

    def applies_to_model(self, model: Instance) -> bool:
        has_no_checkpoints = model.setup.cannot_trim and not model.setup.checkpoints
        return not (model.flags.forbids_prompt_cache() or has_no_checkpoints)

    def note_arrival(self, request: GatewayRequest) -> None:
        latest = chosen_instance(request).state.get(_Latest)
        messages = request.body.get("messages")
        if not (latest.tokens and isinstance(messages, list)):
            return
        count = len(latest.messages)
        if len(messages) > count and messages[:count] == latest.messages:
            report(request.state.number, source="reading ahead", saved=latest.tokens)
            latest.tokens = 0


class InParts(ReadAheadAttempt):
    """Sends ever longer prefixes of the next turn, from where it differs from the slot."""

    async def read(self, request: GatewayRequest, reading: Reading, call_next: CallNext) -> None:
        setup = chosen_instance(request).setup
        reader = Reader(self.child, router.without_loading(request), blame=False)
        tokens = await _up_to_the_next_message(request, reader)
        start = await self._held_of(tokens, reading, reader)
        if len(tokens) - start < WORTH_READING or len(tokens) >= setup.context:
            return
        held_state(request).continues = reading.sent
        pace = Pace(STEP_SECONDS, _smallest_part(setup, len(tokens) - start))
        latest = chosen_instance(request).state.get(_Latest)
        done = start
        while done < len(tokens):
            end = min(done + pace.step, len(tokens))
            began = time.monotonic()
            async with reading.step:
                if reading.is_stopped:
                    break
                (answer,) = await call_next(self._part(request, tokens[:end])).collect()
            if answer.status != 200:
                break
            pace.note(end - done, time.monotonic() - began)
            done = end
            latest.messages = reading.history
            latest.tokens = done - start
        if done > start:
            record(self.fix_id, "repaired", f"read {done - start} tokens of the next turn")

    async def _held_of(self, tokens: list[int], reading: Reading, reader: Reader) -> int:
        """Return how many of the tokens the slot holds, or all if it lacks next to none."""
        sent = router.without_loading(reading.sent)
        earlier = (await whole_prompt_of(self.child, sent, blame=False)).tokens
        shared = common_length(pack(earlier), pack(tokens))
        if shared < len(earlier):
            return shared
        # The server does not tell a reply's tokens. If it has kept its length, it is unchanged.
        written = reading.reply.get("reasoning_content", "") + reading.reply["content"]
        is_kept = len(tokens) - shared >= len(await reader.tokenize(written, whole=False))
        return len(tokens) if is_kept or not earlier else shared

    def _part(self, request: GatewayRequest, tokens: list[int]) -> GatewayRequest:
        options = {name: request.body[name] for name in _ALSO_FOR_A_PART if name in request.body}
        return replace(
            request,
            target=f"{self.backend.prefix}{_ROUTE}?autoload=false",
            route=_ROUTE,
            body={"prompt": tokens, **ONLY_READ, **options},
            bulk=(),
            large_fields=None,
        )


async def _up_to_the_next_message(request: GatewayRequest, reader: Reader) -> list[int]:
    """Return the tokens with which the next turn begins, whatever the user writes."""
    chat = await whole_body(request)
    text, _, _ = (await reader.render(chat) or "").rpartition(NEXT_MESSAGE)
    if chat.get(HAS_BREAKS):
        return (await tokens_of(text, reader))[:-UNSURE_TOKENS]
    return (await reader.tokenize(text, whole=True))[:-UNSURE_TOKENS]


def _smallest_part(setup: Setup, unread: int) -> int:
    if not setup.cannot_trim:
        return WORTH_READING
    most_parts = max(setup.checkpoints // _CHECKPOINTS_FOR_EACH_PART, 1)
    return max(PIECE, unread // most_parts + 1)
