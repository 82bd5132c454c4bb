"""Sends prefixes of a prompt ahead of its request, and keeps that from a hit that would abort."""

from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack

from fixserve import Chunk, record
from fixserve.gateway.bodies import off_loop
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.journal.reporting import report
from fixserve.protocol.collecting import events_in
from fixserve.protocol.events import Reasoning, Text
from fixserve_patches.llama_server.adapter.chat_turns import ChatTurns
from fixserve_patches.llama_server.adapter.held_state import held_state
from fixserve_patches.llama_server.adapter.instance import chosen_instance
from fixserve_patches.llama_server.adapter.parts import PartsRead
from fixserve_patches.llama_server.adapter.prompts import (
    ONLY_READ,
    Prompt,
    choices_of,
    whole_prompt_of,
)
from fixserve_patches.llama_server.adapter.reader import Reader
from fixserve_patches.llama_server.adapter.setup import Setup
from fixserve_patches.llama_server.adapter.version import is_numbered
from fixserve_patches.llama_server.fixes.checkpoint_rescue.other_prompts import prompts_in
from fixserve_patches.llama_server.fixes.checkpoint_rescue.priming_plan import SPACING, Planner
from fixserve_patches.shared.checkpoints.plan import system_stop
from fixserve_patches.shared.checkpoints.tokens import length, pack, prefix

# These decide the state, or the slot that holds it.
_ALSO_FOR_A_PREFIX = ("id_slot", "lora")
# A count of a reply's text may be off by merges, and by marks that the text lacks.
_MERGED_TOKENS = 2
_UNSEEN_TOKENS = 8


class _WatchedReply:
    """Corrects a reply's token counts, and keeps its chunks and how many tokens it `generated`."""

    def __init__(self, parts: PartsRead) -> None:
        self._parts = parts
        self._chunks: list[Chunk] = []
        self.generated: int | None = None

    def corrected(self, chunk: Chunk) -> Chunk:
        """Return the next chunk, with the tokens of the parts counted as computed."""
        self._chunks.append(chunk)
        usage = chunk.usage
        if usage is None:
            return chunk
        if usage.generated is not None:
            self.generated = usage.generated
        return self._parts.counted_in(chunk)

    def texts(self) -> list[str]:
        """Return the reasoning and the text of each choice. Only this parses the chunks."""
        pieces: dict[int, list[str]] = defaultdict(list)
        for event in events_in(self._chunks):
            if isinstance(event, (Text, Reasoning)):
                pieces[event.choice].append(event.text)
        return ["".join(of_choice) for of_choice in pieces.values()]


class Primer:
    """Has one run of one model keep checkpoints at the turns of its prompts."""

    def __init__(
        self, child: ChildClient, fix_id: str, setup: Setup, capacity: int, checkpoint_bytes: int
    ) -> None:
        self._child = child
        self._fix_id = fix_id
        self._setup = setup
        self._checkpoint_bytes = checkpoint_bytes
        self._planner = Planner(
            capacity,
            setup.checkpoints,
            setup.micro_batch,
            recurrent=setup.recurrent,
            twins=not is_numbered(child.backend.version),
        )
        self._fully_cached = self._planner.fully_cached
        self._turns = ChatTurns()
        self._aborts_on_full_hit = setup.recurrent and is_numbered(child.backend.version)
        # These are prompts, each with the text of a reply whose tokens the server did not count.
        self._uncounted: list[tuple[bytes, str]] = []

    @property
    def held_bytes(self) -> int:
        """Return an estimate of the checkpoints' memory, which the server does not tell."""
        return self._planner.held(self._setup.slots) * self._checkpoint_bytes

    @property
    def most_bytes(self) -> int:
        """Return the memory that the checkpoints of all slots can take."""
        return self._setup.slots * self._setup.checkpoints * self._checkpoint_bytes

    async def relay(
        self, request: GatewayRequest, call_next: CallNext
    ) -> AsyncGenerator[Chunk, None]:
        """Yield the reply to a request, after the server has read its prompt in parts."""
        prompt = await self._prompt_to_prime(request)
        if prompt is None or not prompt.tokens:
            if prompt is not None and self._aborts_on_full_hit:
                request = await self._guard_other_prompts(request)
            async for chunk in call_next(request):
                yield chunk
            return
        packed = pack(prompt.tokens)
        parts = PartsRead()
        await self._count_earlier_replies(request)
        async with AsyncExitStack() as before_twins:
            await before_twins.enter_async_context(self._fully_cached.lock(packed))
            if request.body.get("cache_prompt") is not False:
                if self._must_start_over(request, packed):
                    request = self._without_the_cache(request)
                elif not request.bulk:  # each part of such a body would carry its images again
                    reached = await self._prime(request, prompt, packed, parts)
                    # Each repeat of a prompt uses up one of the parts that are safe to send.
                    if self._may_abort(packed) and not _takes_back(reached, prompt):
                        request = self._without_the_cache(request)
            self._expect_checkpoints(packed)
            if not _is_brief(request):
                await before_twins.aclose()
            reply = _WatchedReply(parts)
            try:
                async for chunk in call_next(request):
                    if chunk.is_large:
                        yield await off_loop(True, reply.corrected, chunk)
                    else:
                        yield reply.corrected(chunk)
            finally:
                self._note_slot(request, packed, reply)

    async def _prompt_to_prime(self, request: GatewayRequest) -> Prompt | None:
        """Return a request's prompt, or None if there is nothing to do for it."""
        # A run without the cache matters only for the fully cached prompt that it may leave.
        gets_checkpoints = request.body.get("cache_prompt") is not False and not request.bulk
        if not (gets_checkpoints or self._aborts_on_full_hit):
            return None
        prompt = await whole_prompt_of(self._child, request)
        return None if prompt.tokens and prompt.size >= self._setup.context else prompt

    async def _prime(
        self, request: GatewayRequest, prompt: Prompt, packed: bytes, parts: PartsRead
    ) -> int:
        """Send the parts of a prompt, count them in `parts`, and return where the last ends."""
        process = chosen_instance(request).process
        reader = Reader(self._child, request)
        boundaries: list[int] = []
        system_end = None
        if prompt.size > SPACING:
            unblamed = Reader(self._child, request, blame=False)
            boundaries, system_end = await self._turns.find(request, packed, unblamed)
        state = held_state(request)
        if state.restored:
            self._planner.remember(state.restored, state.checkpoints)
            self._fully_cached.add(state.restored)
        plan = self._planner.plan(packed, boundaries, system_end, state.position)
        report(prompt=prompt.size, has_begun=len(process.working_on) < self._setup.slots)
        if plan.goes_back and plan.start != state.position:
            report(source="checkpoint", saved=plan.start - state.position)
        stops = list(plan.stops)
        if self._may_abort(packed) and not _takes_back(max(stops, default=0), prompt):
            stops.append(prompt.size - 1)
        options = {name: request.body[name] for name in _ALSO_FOR_A_PREFIX if name in request.body}
        held = list(plan.kept)
        reached = 0
        for wanted in stops:
            stop = self._safe_stop(packed, wanted)
            if not stop:
                break
            start = await prompt.cut(reader, self._setup, stop)
            if not start:
                continue
            part = {
                "prompt": start,
                **ONLY_READ,
                **options,
                "response_fields": ["timings", "id_slot"],
            }
            if process.working_on and self._aborts_on_full_hit:
                # The next part may go to another slot, so this one must not stay fully cached.
                part["n_predict"] = 2
            else:
                # That stays so, since the next part may begin with a checkpoint at this very end.
                self._fully_cached.add(prefix(packed, stop))
            self._expect_checkpoints(prefix(packed, stop))
            answer = await reader.ask("/completion", part)
            timings = answer.get("timings")
            if not timings:
                break
            parts.add(answer, request)
            is_alone = not (process.working_on or part["n_predict"])
            if (
                wanted == system_stop(boundaries, system_end)
                and state.at_system_prompt
                and is_alone
            ):
                await state.at_system_prompt(answer["id_slot"])
            held = [at for at in held if at <= timings["cache_n"] + SPACING]
            if wanted in plan.stops:
                held.append(stop)
            reached = stop
        self._planner.remember(packed, held)
        state.checkpoints = held
        if parts.tokens:
            record(self._fix_id, "repaired", f"sent a prompt in {len(stops) + 1} parts")
        return reached

    def _safe_stop(self, packed: bytes, wanted: int) -> int:
        """Return the longest prefix up to `wanted` that the server cannot hold fully, or 0."""
        lengths = range(wanted, 0, -1)
        return next((stop for stop in lengths if prefix(packed, stop) not in self._fully_cached), 0)

    def _may_abort(self, packed: bytes) -> bool:
        return self._aborts_on_full_hit and packed in self._fully_cached

    def _must_start_over(self, request: GatewayRequest, packed: bytes) -> bool:
        if not self._may_abort(packed):
            return False
        # A short prompt has no checkpoint, so the server would start over in any case.
        if length(packed) <= SPACING or request.bulk:
            return True
        is_busy = bool(chosen_instance(request).process.working_on)
        return not self._fully_cached.can_take_back(packed, busy=is_busy)

    def _without_the_cache(self, request: GatewayRequest) -> GatewayRequest:
        record(self._fix_id, "repaired", "read a prompt anew, as a hit might abort")
        return request.with_fields(cache_prompt=False)

    async def _guard_other_prompts(self, request: GatewayRequest) -> GatewayRequest:
        """Turn the cache off for a request that gets no checkpoints and might hit it fully."""
        longest_reply = self._setup.context if request.limit is None else request.limit
        may_abort = False
        for prompt in await prompts_in(request, Reader(self._child, request)):
            may_abort = may_abort or prompt in self._fully_cached
            self._fully_cached.add(prompt, choices_of(request.body))
            self._fully_cached.add_reply(prompt, 1, longest_reply)
            self._expect_checkpoints(prompt)
        if not may_abort or request.body.get("cache_prompt") is False:
            return request
        return self._without_the_cache(request)

    def _note_slot(self, request: GatewayRequest, prompt: bytes, reply: _WatchedReply) -> None:
        """Note what a request has left in its slot, which another prompt may equal."""
        choices = choices_of(request.body)
        if self._aborts_on_full_hit:
            if reply.generated is None or choices > 1:
                self._uncounted += [(prompt, text) for text in reply.texts()]
            elif reply.generated > 1:
                self._fully_cached.add_reply(prompt, reply.generated, reply.generated)
        if _is_brief(request) or (reply.generated or 0) < 2 or choices > 1:
            is_certain = reply.generated is not None and (_is_brief(request) or choices == 1)
            self._fully_cached.add(prompt, choices if is_certain else 0)

    async def _count_earlier_replies(self, request: GatewayRequest) -> None:
        """Count the text of streams that were left, and of several choices. It may come back."""
        reader = Reader(self._child, request, blame=False)
        for entry in list(self._uncounted):
            prompt, text = entry
            count = len(await reader.tokenize(text, whole=False))
            if reader.is_reliable and entry in self._uncounted:
                self._uncounted.remove(entry)
                self._fully_cached.add_reply(prompt, count - _MERGED_TOKENS, count + _UNSEEN_TOKENS)

    def _expect_checkpoints(self, prompt: bytes) -> None:
        if self._aborts_on_full_hit:
            self._fully_cached.add_checkpoints(prompt, self._setup.micro_batch)


def _is_brief(request: GatewayRequest) -> bool:
    """Return whether a request leaves its slot with just its prompt."""
    return request.limit in (0, 1)


def _takes_back(stop: int, prompt: Prompt) -> bool:
    """Return whether a part that ends at `stop` removes the server's copy of the whole prompt.

    If less than half of a slot is kept, the server first saves all of it to its RAM cache.
    """
    return 2 * stop > prompt.size
