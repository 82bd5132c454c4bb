"""Restores a slot before a request that needs it, and has the slots saved when all is quiet."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial

from fixserve import ApiError, record, set_note
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import AttemptInterruptedError
from fixserve.journal.reporting import report
from fixserve.records import log_failure
from fixserve_patches.llama_server.adapter import ram_cache
from fixserve_patches.llama_server.adapter.held_state import HeldState, held_state
from fixserve_patches.llama_server.adapter.instance import Instance
from fixserve_patches.llama_server.adapter.prompts import prompt_of
from fixserve_patches.llama_server.adapter.slot_files import Slots
from fixserve_patches.llama_server.adapter.slot_trust import trust_by_model
from fixserve_patches.llama_server.adapter.version import is_numbered
from fixserve_patches.llama_server.fixes.disk_cache.chats import Chat, Chats
from fixserve_patches.llama_server.fixes.disk_cache.copying import leave_copies
from fixserve_patches.llama_server.fixes.disk_cache.ending import LastChunks
from fixserve_patches.llama_server.fixes.disk_cache.labelling import Labeller
from fixserve_patches.llama_server.fixes.disk_cache.saving import Saver
from fixserve_patches.shared.checkpoints.plan import NEAR
from fixserve_patches.shared.checkpoints.tokens import length, pack
from fixserve_patches.shared.disk.cache_files import SHORTEST, CacheFiles, Match
from fixserve_patches.shared.disk.pauses import IDLE_SECONDS, Pauses
from fixserve_patches.shared.disk.process import DISK

# A server that goes to sleep loses its slots, so they are saved at this share of its idle time.
_BEFORE_SLEEP = 0.8
_GLANCE_SECONDS = 0.05
# A copy goes into a file and out of it, and into the RAM cache and out of it.
_TRANSFERS_FOR_A_COPY = 4
_FILE_HAS_CHANGED = "a model's file has changed"


class SlotCache:
    """The disk cache of one run of one model.

    `is_unchanged` tells whether the model's files are still those that `cache_files` belong to.
    """

    def __init__(
        self,
        child: ChildClient,
        instance: Instance,
        cache_files: CacheFiles,
        is_unchanged: Callable[[], bool],
        pauses: Pauses,
        labeller: Labeller,
    ) -> None:
        self._child = child
        self._instance = instance
        self._cache_files = cache_files
        self._is_unchanged = is_unchanged
        self._pauses = pauses
        self._labeller = labeller
        # Those builds save no checkpoints, and leave a slot's old ones beside a restored state.
        self._needs_prefixes = instance.setup.cannot_trim and is_numbered(child.backend.version)
        self._saver = Saver(
            child, instance, cache_files, pauses, labeller, needs_prefixes=self._needs_prefixes
        )
        self._chats = Chats()
        self._lock = trust_by_model(child)[instance.name].lock
        self._running = 0
        self._quiet_since = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None
        self._saving: asyncio.Future[None] | None = None

    @property
    def is_on(self) -> bool:
        """Return whether it still restores and saves."""
        return self._saver.is_possible

    @property
    def has_unsaved(self) -> bool:
        """Return whether a chat waits to be saved, and still can be."""
        return (
            self.is_on and bool(self._chats.unsaved()) and not self._instance.process.ended.done()
        )

    def turn_off(self, why: str) -> None:
        """Neither restore nor save any more, for as long as this process runs."""
        if self.is_on:
            set_note(self._cache_files.fix_id, f"Off until the next start, as {why}.")
        self._saver.is_possible = False
        self._chats.clear()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Put off saving while the server works on a request."""
        if self._timer:
            self._timer.cancel()
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1
            self._quiet_since = time.monotonic()
            self._chats.release_memory(self._instance.setup.slots)
            self._look_again_in(IDLE_SECONDS)

    @asynccontextmanager
    async def running(
        self, request: GatewayRequest, ending: LastChunks, *, may_restore: bool, may_save: bool
    ) -> AsyncIterator[None]:
        """Surround a request that generates. It goes on from a file if that is quicker."""
        state = held_state(request)
        self._forget_what_it_has_dropped()
        async with self._lock:
            chat, is_held = self._chats.for_request(state.continues or request)
            if may_restore and not is_held:
                await self._restore(request, chat, state)
        if self._needs_prefixes and may_save:
            async with self._lock:  # behind those that came together with it
                state.at_system_prompt = partial(
                    self._save_system_prompt, request, chat, time.monotonic()
                )
        if may_save:
            state.leave_copies = partial(self._leave_copies, request)
        began = time.monotonic()
        with self.busy():
            try:
                yield
            except AttemptInterruptedError:
                if state.restored and not ending.has_output:
                    self._distrust(chat.tokens)
                raise
            finally:
                # These refer to the request, which refers to them.
                state.at_system_prompt = None
                state.leave_copies = None
                if may_save:
                    chat.checkpoints = state.checkpoints or chat.checkpoints
                    chat.wait_for_saving(request)
        self._note_usage(chat, ending, time.monotonic() - began)

    async def save(self, *, is_final: bool) -> None:
        """Save the chats that wait for it. A save that `is_final` does not stop for anything."""
        self._forget_if_asleep()
        if not self.has_unsaved:
            return
        if not await asyncio.to_thread(self._is_unchanged):
            self.turn_off(_FILE_HAS_CHANGED)
            return
        async with self._lock:
            if self._running or not self.has_unsaved:
                return
            try:
                with suppress(ApiError, AttemptInterruptedError):  # the server has ended
                    await self._tokenize_unsaved()
                    if unsaved := self._chats.unsaved():
                        await self._saver.save(unsaved, is_final=is_final)
            except Exception as error:
                log_failure("saving a slot", error)
                for chat in self._chats.unsaved():
                    chat.stop_waiting()
            if not self.is_on:
                self._chats.clear()
            self._chats.release_memory(self._instance.setup.slots)

    async def _tokenize_unsaved(self) -> None:
        for chat in self._chats.unsaved():
            request = chat.untokenized
            if request is not None:
                prompt = await prompt_of(self._child, request, blame=False)
                if chat.untokenized is request:  # or its next turn has ended meanwhile
                    chat.tokens = pack(prompt.tokens)
                    chat.untokenized = None

    def _look_again_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        if not self._running and self.has_unsaved:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._when_idle)

    def _when_idle(self) -> None:
        if self._saving is None or self._saving.done():
            self._saving = asyncio.ensure_future(self._save_if_due())

    async def _save_if_due(self) -> None:
        self._forget_if_asleep()
        try:
            await self._tokenize_unsaved()
        except (ApiError, AttemptInterruptedError):  # the server has ended
            return
        self._chats.release_memory(self._instance.setup.slots)
        if not self._pauses.is_busy and self._seconds_until_due() <= 0:
            await self.save(is_final=False)
        self._look_again_in(max(self._seconds_until_due(), _GLANCE_SECONDS))

    def _seconds_until_due(self) -> float:
        unsaved = self._chats.unsaved()
        needed = self._saver.idle_needed(unsaved)
        asleep_after = self._asleep_after()
        if asleep_after >= 0:
            needed = min(needed, _BEFORE_SLEEP * asleep_after)
        return max(needed - self._pauses.idle_seconds, self._saver.seconds_until_allowed(unsaved))

    def _distrust(self, prompt: bytes) -> None:
        """Drop the files for a prompt if the server may have died of one, to spare the next."""
        process = self._instance.process
        if not process.ended.done() or process.killed_from_outside:
            return
        why = OSError("the server ended as it went on from it")
        for match in self._cache_files.matches(prompt, "slot"):
            if match.shared >= SHORTEST:
                self._cache_files.drop(match.name, why)

    async def _save_system_prompt(
        self, request: GatewayRequest, chat: Chat, began: float, slot: int
    ) -> None:
        """Save a slot at the only moment at which it holds just the system prompt."""
        if self._running == 1 and not self._lock.locked():
            async with self._lock:
                chat.tokens = pack((await prompt_of(self._child, request)).tokens)
                if await asyncio.to_thread(self._is_unchanged):
                    slots = Slots(self._child, self._instance, request.headers)
                    seconds = time.monotonic() - began
                    await self._saver.save_system_prompt(slots, slot, chat, seconds)

    async def _leave_copies(
        self, request: GatewayRequest, tokens: list[int], count: int, seconds: float
    ) -> int:
        """Copy a prefix for other requests, if that takes fewer `seconds` than its reading."""
        cache_files = self._cache_files
        size = self._saver.size.for_tokens(len(tokens))
        copying = _TRANSFERS_FOR_A_COPY * cache_files.read_cost.writing.seconds_for(size)
        if copying > seconds or size > DISK.allowance.left(cache_files.folder.budget):
            return 0
        async with self._lock:
            if self._running > 1:  # another request might take the slot
                return 0
            slots = Slots(self._child, self._instance, request.headers)
            try:
                return await leave_copies(slots, cache_files.folder, tokens, count=count, size=size)
            except OSError:  # the disk is full, so each request reads the prefix itself
                return 0

    def _asleep_after(self) -> int:
        return self._instance.flags.number("--sleep-idle-seconds", -1)

    def _forget_if_asleep(self) -> None:
        if not self._running and 0 <= self._asleep_after() < time.monotonic() - self._quiet_since:
            self._chats.clear()

    def _forget_what_it_has_dropped(self) -> None:
        """Forget the chats that fit neither into the server's slots nor into its RAM cache."""
        setup = self._instance.setup
        self._forget_if_asleep()
        mebibytes = self._instance.flags.number(ram_cache.FLAG, ram_cache.USUAL_MEBIBYTES)
        if mebibytes >= 0:
            beside = mebibytes * 2**20 / max(self._saver.size.measured_per_token, 1)
            self._chats.keep_within(beside, 1 if setup.pool and mebibytes else setup.slots)

    async def _restore(self, request: GatewayRequest, chat: Chat, state: HeldState) -> None:
        """Put the best file into a slot, if that is quicker than going on from what is held."""
        setup = self._instance.setup
        cache_files = self._cache_files
        # Any other request might take the slot, and leave checkpoints in it.
        has_a_slot = self._running < (1 if self._needs_prefixes else setup.slots)
        held_files = {name for other in self._chats for name in other.files}
        is_all_held = set(cache_files.names()) <= held_files
        has_other_files = bool(cache_files.names()) and (self._needs_prefixes or not is_all_held)
        if not has_a_slot or not (has_other_files or self._labeller.has_work):
            return
        tokens = (await prompt_of(self._child, request)).tokens
        if not 0 < len(tokens) < setup.context:
            return
        prompt = pack(tokens)
        has_one_slot_filled = bool(setup.pool) or setup.slots == 1
        nearest, held = self._chats.nearest(prompt, has_one_slot_filled=has_one_slot_filled)
        if nearest is not chat and held and held >= length(nearest.tokens) - NEAR:
            # The request extends that state, though its body did not show it.
            self._chats.remove(nearest)
            chat.files = chat.files | nearest.files
        chat.tokens = prompt
        chat.floor = nearest.floor if held > nearest.floor else 0
        await self._labeller.finish_those_for(cache_files, prompt, held)
        matches = await asyncio.to_thread(cache_files.matches, prompt, "slot")
        usable = [(self._position(match, len(tokens)), match) for match in matches]
        for position, match in sorted(usable, key=lambda each: (-each[0], each[1].end)):
            # A longer one would take cells of the pool that this request has not claimed.
            is_too_long = self._running and setup.pool and match.end > len(tokens)
            if is_too_long or not cache_files.is_worth_reading([match.name], position - held):
                continue
            if not await self._load(request, match.name, tokens[-1]):
                continue
            label = cache_files.label(match.name)
            if not label:
                continue
            state.restored = label.tokens
            state.position = position
            state.checkpoints = label.facts["checkpoints"]
            report(source="disk", saved=position - held)
            chat.files = chat.files | {match.name}
            chat.floor = position if self._needs_prefixes else 0
            outcome = f"resumed at token {position} in place of {held}"
            record(cache_files.fix_id, "repaired", outcome)
            return

    def _position(self, match: Match, prompt_length: int) -> int:
        """Return the token from which the server could go on with that file."""
        shared = min(match.shared, prompt_length - 1)
        if not self._instance.setup.cannot_trim or shared == match.end:
            return shared
        label = self._cache_files.label(match.name)
        places = label.facts["checkpoints"] if label else ()
        return max((int(at) for at in places if at <= shared), default=0)

    async def _load(self, request: GatewayRequest, name: str, any_token: int) -> bool:
        """Have the server restore a file, and return whether it did."""
        cache_files = self._cache_files
        slots = Slots(self._child, self._instance, request.headers)
        if not await asyncio.to_thread(self._is_unchanged):
            self.turn_off(_FILE_HAS_CHANGED)
            return False
        try:
            await asyncio.to_thread(cache_files.check, name)
            # For this the server frees a slot as usual, and drops that slot's checkpoints.
            slot = await slots.read([max(any_token, 0)], cached=False)
            if slot is None:
                return False
            status = await slots.act("restore", slot, cache_files.folder.path / name)
        except OSError:
            return False
        if not status:
            cache_files.drop(name, OSError("the server ended as it read it"))
        cache_files.folder.mark_used([name])
        return status == 200

    def _note_usage(self, chat: Chat, ending: LastChunks, seconds: float) -> None:
        """Learn the length of the reply, and the speed of a prefill."""
        for chunk in ending.small:
            usage = chunk.usage
            if not usage:
                continue
            chat.reply_tokens = usage.generated or 0
            if usage.prompt and usage.cached is not None:
                self._cache_files.read_cost.note_computed(usage.prompt - usage.cached, seconds)
