"""Starts the server again with a larger batch, when a text to embed or rerank needs one.

Most such models read a text in one pass, so it has to fit the physical batch. A large batch costs
memory for as long as the server runs, so it is set only once a text has needed it.
"""

import asyncio
import math
import re
from collections.abc import AsyncIterator
from typing import cast

import psutil

from fixserve import Chunk, RequestError, record, refusal, set_note
from fixserve.errors import ContextFullError
from fixserve.gateway.backend import Layer
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol.paths import at, objects_in
from fixserve_patches.llama_server.adapter.instance import setup_of
from fixserve_patches.llama_server.backend import LlamaServer
from fixserve_patches.shared.embedding_memory import one_pass_bytes, too_large_for_memory
from fixserve_patches.shared.memory.budget import machine_memory

_ROUTES = re.compile(r"(/v1)?/(embeddings?|rerank(ing)?)")
_TOO_LARGE = re.compile(rb"input \((\d+) tokens\) is too large to process")
_PHYSICAL_BATCH = "-ub --ubatch-size UBATCH"
_LOGICAL_BATCH = "-b --batch-size BATCH"
_SMALLEST_HEAD = 64
_SHARE_OF_FREE_MEMORY = 0.75
_POLL_SECONDS = 0.02


class LongEmbeddings(Layer):
    """Sends a text again, to a server whose batch holds it."""

    def __init__(self, child: ChildClient, fix_id: str) -> None:
        super().__init__(child, fix_id)
        self._server = cast(LlamaServer, self.backend)
        self._batch_size = 0
        # The server did not start with a batch for so many tokens.
        self._too_many = math.inf
        self._lock = asyncio.Lock()

    def applies_to(self, request: GatewayRequest) -> bool:
        return bool(_ROUTES.fullmatch(request.route))

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        longest = 0
        while True:
            complaint = None
            async for chunk in call_next(request):
                complaint = _TOO_LARGE.search(chunk) if chunk.status == 500 else None
                if complaint is None:
                    yield chunk
            if complaint is None:
                return
            tokens = int(complaint[1])
            if tokens <= longest:
                raise self._refusal(tokens, "The server does not take a larger batch.")
            longest = tokens
            # If the client leaves, a server that cannot start must still get its old flags back.
            await asyncio.shield(self._make_room(request, longest))

    async def _make_room(self, request: GatewayRequest, tokens: int) -> None:
        async with self._lock:
            setup = await setup_of(self.child, request)
            if setup.context and tokens > setup.context:
                record(self.fix_id, "refused", f"a text of {tokens} tokens")
                raise ContextFullError(tokens, setup.context, "input")
            if tokens <= self._batch_size:  # another request has seen to it
                return
            if setup.is_router or self.child.supervisor.fix_id is None:
                raise self._refusal(tokens, "This model reads a text in one batch.")
            limit = self._server.flags.number(_LOGICAL_BATCH, setup.context or tokens)
            if self._server.flags.value(_PHYSICAL_BATCH) or tokens > limit:
                raise self._refusal(tokens, "That is more than the batch size that was set.")
            # Doubling keeps the restarts few.
            roomy = min(1 << (tokens - 1).bit_length(), limit, setup.context or tokens)
            size = await self._size_that_fits(request, tokens, roomy)
            if tokens >= self._too_many or not await self._restart_with(size):
                self._too_many = min(self._too_many, tokens)
                raise self._refusal(tokens, "The server did not start with a batch of that size.")

    async def _size_that_fits(self, request: GatewayRequest, tokens: int, roomy: int) -> int:
        models = await self.child.look("/v1/models", request.headers)
        facts = next((model.get("meta") for model in objects_in(at(models, ("data",)))), None)
        width = int(at(facts, ("n_embd",)) or 0)
        vocabulary = int(at(facts, ("n_vocab",)) or 0)
        has_flash_attention = self._server.flags.value("-fa --flash-attn FLASH_ATTN") != "off"
        heads = 1 if has_flash_attention else width // _SMALLEST_HEAD
        free = min(psutil.virtual_memory().available, machine_memory())
        room = int(free * _SHARE_OF_FREE_MEMORY)
        for size in (roomy, tokens):
            needed = one_pass_bytes(size, width=width, heads=heads, vocabulary=vocabulary)
            if needed <= room:
                return size
        raise self._refusal(tokens, too_large_for_memory(tokens, needed, room))

    async def _restart_with(self, size: int) -> bool:
        """Return whether the server came up. If not, it goes back to the flags that it had."""
        supervisor = self.child.supervisor
        old_process = await supervisor.ready()
        record(self.fix_id, "restarted", f"restarting the server with a batch of {size} tokens")
        self._server.set_batch_size(size)
        # The gateway sends the requests that this interrupts again.
        old_process.kill_for_a_restart("to raise its batch size")
        while not supervisor.has_ended:
            process = supervisor.process
            if process is not None and process is not old_process:
                if supervisor.is_ready:
                    self._batch_size = size
                    set_note(self.fix_id, f"The batch was raised to {size} tokens for a long text.")
                    return True
                if process.ended.done():
                    break
            await asyncio.sleep(_POLL_SECONDS)
        self._server.set_batch_size(self._batch_size or None)
        return False

    def _refusal(self, tokens: int, why: str) -> RequestError:
        message = (
            f"A text has {tokens} tokens. {why} Send shorter texts, or start the model with "
            f"--batch-size {tokens} --ubatch-size {tokens}."
        )
        return refusal(self.fix_id, "input", message, code="context_length_exceeded")
