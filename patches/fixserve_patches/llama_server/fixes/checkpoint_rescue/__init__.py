"""Has the server read a new prompt turn by turn. It keeps a checkpoint near each end."""

import asyncio
import signal
from collections import Counter
from collections.abc import Coroutine, Sequence
from contextlib import AsyncExitStack
from contextvars import ContextVar
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from fixserve import Chunk, record, set_note
from fixserve.gateway.backend import Call, Child, ChildClient, Head, Layer, Relay, Sink, off_loop
from fixserve.gateway.call import InterruptedCallError
from fixserve.journal.reporting import report
from fixserve.protocol.events import Reasoning, Text
from fixserve_patches.llama_server.adapter.dialects import DIALECTS
from fixserve_patches.llama_server.adapter.held_state import held_state
from fixserve_patches.llama_server.adapter.instance import Instance, instance_of
from fixserve_patches.llama_server.adapter.journal import note_part
from fixserve_patches.llama_server.adapter.prompts import (
    ONLY_READ,
    Prompt,
    choices_of,
    whole_prompt_of,
)
from fixserve_patches.llama_server.adapter.reader import Reader
from fixserve_patches.llama_server.adapter.setup import Setup
from fixserve_patches.llama_server.adapter.version import is_numbered
from fixserve_patches.llama_server.backend import LlamaServer
from fixserve_patches.llama_server.fixes.checkpoint_rescue.budget import Budget, Demand
from fixserve_patches.llama_server.fixes.checkpoint_rescue.fully_cached import FullyCachedPrompts
from fixserve_patches.llama_server.fixes.checkpoint_rescue.other_prompts import prompts_in
from fixserve_patches.llama_server.fixes.checkpoint_rescue.priming_plan import SPACING, Planner
from fixserve_patches.shared.checkpoints.plan import system_stop
from fixserve_patches.shared.checkpoints.tokens import length, pack, prefix
from fixserve_patches.shared.checkpoints.turns import Message, Turns

T = TypeVar("T")

# What decides the state, or the slot that holds it.
_ALSO_FOR_A_PREFIX = ("id_slot", "lora")
_TEMPLATE_OPTIONS = ("tools", "chat_template_kwargs", "reasoning_effort")
_ANSWER_SECONDS = 600
_MAX_MISSES = 2
# How far a count of a reply's text may be off: by merges, and by marks that the text lacks.
_MERGED_TOKENS = 2
_UNSEEN_TOKENS = 8
_TOLD = ("timings", "id_slot")
# The policy's thread inherits the reader of the request that it works for.
_reader: ContextVar[Reader] = ContextVar("reader")


class _TrueCounts(Sink):
    """Corrects a reply's counts, and keeps what it told of `generated` and `cached` tokens."""

    def __init__(self, onward: Sink, call: Call) -> None:
        super().__init__(onward)
        self._call = call
        self.primed = 0
        self.generated: int | None = None
        self.cached: int | None = None

    async def whole(self, head: Head, data: bytes) -> None:
        chunk = self._call.chunk(data)
        await self.onward.whole(head, await off_loop(chunk.is_large, self._correct, chunk))

    async def event(self, data: bytes) -> None:
        await self.onward.event(self._correct(self._call.chunk(data)))

    def _correct(self, chunk: Chunk) -> Chunk:
        """Primed tokens were in the cache only because they had been computed for this request."""
        if (usage := chunk.usage) is None:
            return chunk
        self.generated = self.generated if usage.generated is None else usage.generated
        if self.primed and self.cached is None:
            self.cached = usage.cached
        if not (primed := min(self.primed, usage.cached or 0)):
            return chunk
        return chunk.edited(lambda reply: chunk.dialect.shifted(reply, cached=-primed))


class _Recorded(Sink):
    """Keeps a reply's chunks, which are parsed only if its text is asked for."""

    def __init__(self, onward: Sink, call: Call) -> None:
        super().__init__(onward)
        self._call = call
        self._chunks: list[Chunk] = []

    async def whole(self, head: Head, data: bytes) -> None:
        self._chunks.append(self._call.chunk(data))
        await self.onward.whole(head, self._chunks[-1])

    async def event(self, data: bytes) -> None:
        self._chunks.append(self._call.chunk(data))
        await self.onward.event(self._chunks[-1])

    def texts(self) -> list[str]:
        """Returns the reasoning and the text of each choice."""
        pieces: dict[int, list[str]] = {}
        for chunk in self._chunks:
            for event in chunk.content:
                if isinstance(event, (Text, Reasoning)):
                    pieces.setdefault(event.choice, []).append(event.text)
        return ["".join(of_choice) for of_choice in pieces.values()]


class _RestartedError(InterruptedCallError):
    counts = False


class CheckpointRescue(Layer):
    per_attempt = True

    def __init__(self, link: ChildClient, fix_id: str) -> None:
        super().__init__(link, fix_id)
        self._of_instances: WeakKeyDictionary[Instance, _Rescue] = WeakKeyDictionary()
        self._budget = Budget(cast(LlamaServer, self.backend), link.settings.checkpoint_bytes)
        self._budget.bound_at_start()

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        instance = await instance_of(self.link, call) if call.route in DIALECTS else None
        if instance is None or instance.setup.checkpoints < 1:
            await onward(call, sink)
            return
        if instance not in self._of_instances:
            demand = await asyncio.to_thread(self._budget.demand_of, instance)
            await self._bound_a_new_model(instance, demand)
            capacity = self._budget.for_one_prompt(instance, demand)
            rescue = _Rescue(self.link, self.fix_id, instance.setup, capacity, demand.size)
            self._of_instances.setdefault(instance, rescue)
        # The latest comes last.
        rescue = self._of_instances[instance] = self._of_instances.pop(instance)
        try:
            await rescue.relay(call, sink, onward)
        finally:
            self._report_bytes()

    async def _bound_a_new_model(self, instance: Instance, demand: Demand) -> None:
        """Its file was not there at the start, as before a first download. Nothing has run yet."""
        if instance.setup.checkpoints <= self._budget.allowed(demand):
            return
        if instance.setup.is_router or self.link.supervisor.fix_id is None:
            return
        if not instance.child.ended.done():
            count = self._budget.bound([demand])
            record(self.fix_id, "retried", f"restarting the server with {count} checkpoints a slot")
            instance.child.send_signal(signal.SIGKILL)
        await asyncio.shield(instance.child.ended)
        raise _RestartedError

    def _report_bytes(self) -> None:
        running = [
            rescue
            for instance, rescue in self._of_instances.items()
            if not instance.child.ended.done()
        ]
        del running[: -self._budget.loaded_models]  # a router has unloaded those
        held = sum(rescue.held_bytes for rescue in running)
        self._budget.report(held=held, most=sum(rescue.most_bytes for rescue in running))


class _Rescue(Layer):
    """For one run of one model."""

    def __init__(
        self, link: ChildClient, fix_id: str, setup: Setup, capacity: int, checkpoint_bytes: int
    ) -> None:
        super().__init__(link, fix_id)
        self._setup = setup
        self._checkpoint_bytes = checkpoint_bytes
        self._planner = Planner(
            capacity,
            setup.checkpoints,
            setup.micro_batch,
            recurrent=setup.recurrent,
            twins=not is_numbered(link.backend.version),
        )
        self._learnt: tuple[Turns, int] | None = None
        self._aborts_on_full_hit = setup.recurrent and is_numbered(link.backend.version)
        # Prompts, each with the text of a reply whose number of tokens the server did not tell.
        self._uncounted: list[tuple[bytes, str]] = []
        self._misses: Counter[str] = Counter()
        self._loop = asyncio.get_running_loop()

    @property
    def held_bytes(self) -> int:
        """An estimate, as the server does not tell."""
        return self._planner.held(self._setup.slots) * self._checkpoint_bytes

    @property
    def most_bytes(self) -> int:
        return self._setup.slots * self._setup.checkpoints * self._checkpoint_bytes

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        # A run without the cache matters only for the fully cached prompt that it may leave.
        gets_checkpoints = call.body.get("cache_prompt") is not False and not call.bulk
        if gets_checkpoints or self._aborts_on_full_hit:
            prompt = await whole_prompt_of(self.link, call)
            if prompt.tokens and prompt.size < self._setup.context:
                await self._rescue(call, prompt, _TrueCounts(sink, call), onward)
                return
            if self._aborts_on_full_hit and not prompt.tokens:
                call = await self._guard_other_prompts(call)
        await onward(call, sink)

    async def _rescue(self, call: Call, prompt: Prompt, counts: _TrueCounts, onward: Relay) -> None:
        child, choices = await self.link.supervisor.ready(), choices_of(call.body)
        fully_cached = self._planner.fully_cached
        packed, sent = pack(prompt.tokens), list[bytes]()
        is_alone = not child.working_on
        is_brief = call.request.limit in (0, 1)
        await self._count_earlier_replies(call)
        async with AsyncExitStack() as turn:
            await turn.enter_async_context(fully_cached.lock(packed))
            if call.body.get("cache_prompt") is not False:
                if self._must_start_over(call, packed, fully_cached, child):
                    record(self.fix_id, "repaired", "read a prompt anew, as a hit might abort")
                    call = call.with_field("cache_prompt", False)
                elif self._can_prime(call):
                    counts.primed = await self._prime(call, prompt, packed, sent)
            self._expect_checkpoints(packed)
            if not is_brief:
                await turn.aclose()
            reply = _Recorded(counts, call)
            try:
                await onward(call, reply)
            finally:
                if self._aborts_on_full_hit:
                    self._note_reply(packed, reply, counts.generated if choices == 1 else None)
                if is_brief or (counts.generated or 0) < 2 or choices > 1:
                    is_certain = counts.generated is not None and (is_brief or choices == 1)
                    fully_cached.add(packed, choices if is_certain else 0)
                if counts.generated is not None:  # a refused request leaves its prefixes
                    fully_cached.forget(sent)
        if is_alone and not child.working_on and DIALECTS[call.route].counted_at:
            self._check_conversion(call.route, counts)

    async def _guard_other_prompts(self, call: Call) -> Call:
        """Turns the cache off for a request that gets no checkpoints and might hit it fully."""
        fully_cached = self._planner.fully_cached
        limit = call.request.limit
        longest_reply = self._setup.context if limit is None or limit < 0 else limit
        may_abort = False
        for prompt in await prompts_in(call, Reader(self.link, call)):
            may_abort = may_abort or prompt in fully_cached
            fully_cached.add(prompt, choices_of(call.body))
            fully_cached.add_reply(prompt, 1, longest_reply)
            self._expect_checkpoints(prompt)
        if not may_abort or call.body.get("cache_prompt") is False:
            return call
        record(self.fix_id, "repaired", "read a prompt anew, as a hit might abort")
        return call.with_field("cache_prompt", False)

    def _can_prime(self, call: Call) -> bool:
        """Each part of a very large body would carry its images again."""
        return not call.bulk and self._misses[call.route] < _MAX_MISSES

    def _note_reply(self, prompt: bytes, reply: "_Recorded", generated: int | None) -> None:
        if generated is None:
            self._uncounted += [(prompt, text) for text in reply.texts()]
        elif generated > 1:
            self._planner.fully_cached.add_reply(prompt, generated, generated)

    async def _count_earlier_replies(self, call: Call) -> None:
        """For a stream that was left, and for several choices. A client can send that text back."""
        reader = Reader(self.link, call, blame=False)
        for entry in list(self._uncounted):
            prompt, text = entry
            count = len(await reader.tokenize(text, whole=False))
            if reader.is_reliable and entry in self._uncounted:
                self._uncounted.remove(entry)
                fewest = count - _MERGED_TOKENS
                self._planner.fully_cached.add_reply(prompt, fewest, count + _UNSEEN_TOKENS)

    def _expect_checkpoints(self, prompt: bytes) -> None:
        if self._aborts_on_full_hit:
            self._planner.fully_cached.add_checkpoints(prompt, self._setup.micro_batch)

    def _check_conversion(self, route: str, counts: _TrueCounts) -> None:
        """For these routes the server tells only how many tokens it reads, and not which."""
        if counts.cached is None:
            return
        has_missed = 2 * counts.cached < counts.primed - 2 * SPACING
        self._misses[route] = self._misses[route] + 1 if has_missed else 0
        if self._misses[route] >= _MAX_MISSES:
            set_note(self.fix_id, f"off for {route}, whose prompts the server renders otherwise")

    def _must_start_over(
        self, call: Call, packed: bytes, fully_cached: FullyCachedPrompts, child: Child
    ) -> bool:
        if not (self._aborts_on_full_hit and packed in fully_cached):
            return False
        # A short prompt has no checkpoint, so the server would start over in any case.
        if length(packed) <= SPACING or not self._can_prime(call):
            return True
        return not fully_cached.can_take_back(packed, busy=bool(child.working_on))

    async def _prime(self, call: Call, prompt: Prompt, packed: bytes, sent: list[bytes]) -> int:
        """Returns how many tokens that computed, and adds the prefixes to `sent`."""
        reader, child = Reader(self.link, call), await self.link.supervisor.ready()
        tokens, planner = prompt.tokens, self._planner
        turns = await self._read_turns(call, packed) if len(tokens) > SPACING else ([], None)
        if (state := held_state(call)).restored:
            planner.remember(state.restored, state.checkpoints)
            planner.fully_cached.add(state.restored)
        plan = planner.plan(packed, *turns, state.position)
        report(prompt=len(tokens), has_begun=len(child.working_on) < self._setup.slots)
        if plan.goes_back and plan.start != state.position:
            report(source="checkpoint")
        stops, fully_cached = list(plan.stops), planner.fully_cached
        if self._aborts_on_full_hit and packed in fully_cached and not stops:
            stops.append(len(tokens) - 1)
        options = {name: call.body[name] for name in _ALSO_FOR_A_PREFIX if name in call.body}
        held, computed = list(plan.kept), 0
        for wanted in stops:
            safe = (n for n in range(wanted, 0, -1) if prefix(packed, n) not in fully_cached)
            if not (stop := next(safe, 0)):
                break
            if not (start := await prompt.cut(reader, self._setup, stop)):
                continue
            part = {"prompt": start, **ONLY_READ, **options}
            if child.working_on and self._aborts_on_full_hit:
                # The next part may go to another slot, so this one must not stay fully cached.
                part["n_predict"] = 2
            else:
                sent.append(prefix(packed, stop))
                fully_cached.add(sent[-1])
            self._expect_checkpoints(prefix(packed, stop))
            answer = await reader.ask("/completion", part | {"response_fields": _TOLD})
            if not (timings := answer.get("timings")):
                break
            note_part(answer)
            is_alone = not (child.working_on or part["n_predict"])
            if wanted == system_stop(*turns) and state.at_system_prompt and is_alone:
                await state.at_system_prompt(answer["id_slot"])
            held = [at for at in held if at <= timings["cache_n"] + SPACING]
            held += [stop] * (wanted in plan.stops)
            computed += timings["prompt_n"]
        planner.remember(packed, held)
        state.checkpoints = held
        if computed:
            record(self.fix_id, "repaired", f"sent a prompt in {len(stops) + 1} parts")
        return computed

    async def _read_turns(self, call: Call, prompt: bytes) -> tuple[list[int], int | None]:
        """The turn boundaries, and the end of the system prompt."""
        _reader.set(reader := Reader(self.link, call, blame=False))
        if (learnt := self._learnt) is None:
            turns = await asyncio.to_thread(Turns, self._render, self._tokenize)
            # The policy tokenizes without the tokens that the model wants before a prompt.
            learnt = (turns, len(await reader.tokenize("", whole=True)))
            self._learnt = learnt if reader.is_reliable else None
        turns, lead = learnt
        boundaries, dialect = turns.boundaries(prompt), DIALECTS[call.route]
        if not dialect.is_chat:
            return boundaries, None
        chat = dialect.as_chat(call.body)
        options = {name: chat[name] for name in _TEMPLATE_OPTIONS if name in chat}
        rest = prompt[len(prefix(prompt, lead)) :]
        end = await asyncio.to_thread(turns.system_end, rest, chat["messages"], options)
        return boundaries, end and end + lead

    def _render(self, messages: Sequence[Message], **options: Any) -> str:
        return self._wait_for(_reader.get().render({"messages": messages, **options})) or ""

    def _tokenize(self, text: str) -> list[int]:
        return self._wait_for(_reader.get().tokenize(text, whole=False))

    def _wait_for(self, question: Coroutine[Any, Any, T]) -> T:
        """The shared policy asks without awaiting, so it runs in a thread."""
        return asyncio.run_coroutine_threadsafe(question, self._loop).result(_ANSWER_SECONDS)
