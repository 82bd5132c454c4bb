"""Starts llama-server with its own drafts from the prompt, and again without them if they lose.

No request can turn them on or off, so a restart is the only way.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import cast

from fixserve import ApiError, Chunk, record, set_note
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import AttemptInterruptedError, CallNext
from fixserve.protocol.paths import at
from fixserve.records import logger
from fixserve_patches.llama_server.adapter.dialects import DIALECTS
from fixserve_patches.llama_server.adapter.prompts import ONLY_READ
from fixserve_patches.llama_server.backend import LlamaServer
from fixserve_patches.llama_server.fixes.prompt_drafts import flags
from fixserve_patches.llama_server.fixes.prompt_drafts.balance import Balance

_IDLE_SECONDS = 5.0
# If a model cannot be measured, a drafted token is taken to cost what it does on a slow CPU.
_USUAL_TOKEN_COST = 0.3


class PromptDrafts(Layer):
    """Measures the cost of a draft as the server starts, and keeps the account of each reply."""

    place = Place.BEFORE_ATTEMPT

    def __init__(self, child: ChildClient, fix_id: str) -> None:
        super().__init__(child, fix_id)
        self._server = cast(LlamaServer, self.backend)
        self._balance = Balance(_USUAL_TOKEN_COST)
        self._running = 0
        self._giving_up: asyncio.Future[None] | None = None
        if (reason := flags.why_not(self._server)) is not None:
            set_note(fix_id, reason)
            return
        self._server.draft_flags = flags.for_drafts(self._server)
        self._measuring = asyncio.ensure_future(self._measure())

    def applies_to(self, request: GatewayRequest) -> bool:
        return bool(self._server.draft_flags)

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        await asyncio.shield(self._measuring)
        if request.body.get("post_sampling_probs"):
            await self._restart_without("the server leaves a draft's post_sampling_probs out")
            raise AttemptInterruptedError("the server was restarted", counts=False)
        if self._giving_up is not None:
            self._giving_up.cancel()
        last: deque[Chunk] = deque(maxlen=3)
        self._running += 1
        try:
            async for chunk in call_next(request):
                last.append(chunk)
                yield chunk
        finally:
            self._running -= 1
            if request.route in DIALECTS:
                self._note_reply(list(last))
            if self._balance.is_worth_a_restart and not self._running:
                self._giving_up = asyncio.ensure_future(self._give_up_when_idle())

    def _note_reply(self, chunks: list[Chunk]) -> None:
        timed = [chunk for chunk in chunks if not chunk.is_large and chunk.mentions(b'"draft_n"')]
        timings = at(timed[-1].json, ("timings",)) if timed else None
        if not (isinstance(timings, dict) and "draft_n" in timings):
            return
        accepted = timings["draft_n_accepted"]
        length = timings["cache_n"] + timings["prompt_n"] + timings["predicted_n"]
        self._balance.note_reply(drafted=timings["draft_n"], accepted=accepted, conversation=length)
        if accepted:
            record(self.fix_id, "repaired", "took tokens from drafts of the prompt", once=True)

    async def _measure(self) -> None:
        """Time plain steps and drafts, while no slot holds anything that this could push out."""
        with suppress(ApiError):  # the server has not come up
            await self.child.supervisor.ready()
        headers = self.backend.own_headers()
        token = at(await self.child.look("/tokenize", headers, {"content": "a"}), ("tokens", -1))
        if token is None:
            return
        # The model is made to write this token. Its first completes a match, and its second, which
        # refutes the draft, ends the reply.
        others = range(token + 1, token + 1 + flags.DRAFTED)
        prompt = [token + 1, *[token] * flags.MATCHED, *others, *[token] * (flags.MATCHED - 1)]
        body = {**ONLY_READ, "prompt": prompt, "stop": ["aa", "a a"]}
        # A limit of two tokens leaves no room for a draft.
        *plain, drafting = [
            at(
                await self.child.look("/completion", headers, body | {"n_predict": limit}),
                ("timings",),
            )
            or {}
            for limit in (2, 2, 2 + flags.DRAFTED)
        ]
        step = min(timings.get("predicted_ms", 0) for timings in plain)
        if step and drafting.get("draft_n"):
            token_cost = (drafting["predicted_ms"] / step - 1) / drafting["draft_n"]
            self._balance = Balance(max(token_cost, 0))
            logger.info("fixserve: a drafted token costs %.2f of a plain step", token_cost)

    async def _give_up_when_idle(self) -> None:
        await asyncio.sleep(_IDLE_SECONDS)
        await asyncio.shield(asyncio.gather(*self.child.supervisor.begin_last_work()))
        await asyncio.shield(self._restart_without("drafts have cost more than they saved"))

    async def _restart_without(self, why: str) -> None:
        process = await self.child.supervisor.ready()
        if self._server.draft_flags:
            self._server.draft_flags = ()
            set_note(self.fix_id, f"Off until the next start, as {why}.")
            process.kill_for_a_restart("to turn its drafts off")
            await asyncio.shield(process.ended)
