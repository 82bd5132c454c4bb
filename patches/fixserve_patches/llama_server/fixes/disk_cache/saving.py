"""Has llama-server write the slots of one instance to files, at a moment that harms no turn."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fixserve import record, set_note
from fixserve.gateway.child_client import ChildClient
from fixserve_patches.llama_server.adapter import slot_files
from fixserve_patches.llama_server.adapter.instance import Instance
from fixserve_patches.llama_server.adapter.slot_files import Slots
from fixserve_patches.llama_server.adapter.slot_size import SlotSize
from fixserve_patches.llama_server.adapter.slot_trust import trust_by_model
from fixserve_patches.llama_server.fixes.disk_cache.chats import Chat
from fixserve_patches.llama_server.fixes.disk_cache.labelling import Labeller, SlotFile
from fixserve_patches.shared.checkpoints.plan import NEAR
from fixserve_patches.shared.checkpoints.tokens import common_length, length, pack, unpack
from fixserve_patches.shared.disk.cache_files import SHORTEST, CacheFiles, Match
from fixserve_patches.shared.disk.pauses import Pauses
from fixserve_patches.shared.disk.process import DISK
from fixserve_patches.shared.disk.read_cost import SMALL_BYTES

# The next turn may lack the end of a prompt, where a template opens the reply.
_OPENING_TOKENS = 8
# A request waits for the save of its system prompt at most this share of its time so far.
_SHARE_OF_A_REQUEST = 0.1
_CANNOT_SAVE = "Writes nothing, as this build saves no slot while it has a projector."


class _Saved(NamedTuple):
    """A slot's file, and the chat that it holds."""

    chat: Chat
    file: SlotFile


class Saver:
    """Saves the slots of one instance.

    Where files hold no checkpoints, a model that `needs_prefixes` gets a file for each prefix. The
    server writes a whole slot, cannot be interrupted in that, and computes nothing meanwhile.
    """

    def __init__(
        self,
        child: ChildClient,
        instance: Instance,
        cache_files: CacheFiles,
        pauses: Pauses,
        labeller: Labeller,
        *,
        needs_prefixes: bool,
    ) -> None:
        self._child = child
        self._instance = instance
        self._cache_files = cache_files
        self._pauses = pauses
        self._labeller = labeller
        self._needs_prefixes = needs_prefixes
        self._trust = trust_by_model(child)[instance.name]
        self._saved_tasks: dict[int, int | None] = {}
        self.size = SlotSize(instance, child.backend.version)
        self.is_possible = True

    def idle_needed(self, chats: Sequence[Chat]) -> float:
        """Return how long the server must have been idle before a slot of these chats is saved."""
        size = self._largest(chats)
        # It then writes a second file, and reads the first.
        transfers = 3 if self._needs_prefixes else 1
        seconds = transfers * self._cache_files.read_cost.writing.seconds_for(size)
        return self._pauses.idle_needed(size, seconds)

    def seconds_until_allowed(self, chats: Sequence[Chat]) -> float:
        """Return when the hour's allowance has room for a slot of these chats."""
        return DISK.allowance.seconds_until(self._largest(chats), self._cache_files.folder.budget)

    async def save(self, chats: Sequence[Chat], *, is_final: bool) -> None:
        """Save those of them that are still in a slot. Hold the trust's lock for this.

        Unless it `is_final`, it stops for a request or the allowance, and the rest stay unsaved.
        """
        slots = Slots(self._child, self._instance, chats[-1].headers)
        trusted = await self._trust.trusted_slots(slots)
        if trusted and self._is_too_large(chats[-1]):
            latest = max(trusted, key=lambda slot: trusted[slot] or 0)
            self._saved_tasks[latest] = trusted[latest]
        wanted = [chat for chat in chats if self._is_wanted(chat)]
        changed = [
            (slot, task)
            for slot, task in trusted.items()
            if wanted and (task is None or task != self._saved_tasks.get(slot))
        ]
        saved: list[_Saved] = []
        is_complete = True
        try:
            for slot, task in changed:
                if not (is_final or self._may_go_on(wanted)):
                    is_complete = False
                    break
                if found := await self._save_slot(slots, slot, wanted, "turn"):
                    saved.append(found)
                self._saved_tasks[slot] = task
            if self._needs_prefixes:
                for each in saved:
                    if is_final or self._may_write_another(each.file.size):
                        await self._save_prompt(slots, each, is_final=is_final)
        finally:
            for each in saved:
                self._labeller.add(each.file)
        finished = chats if is_complete else [each.chat for each in saved]
        for chat in finished:
            chat.stop_waiting()

    async def save_system_prompt(self, slots: Slots, slot: int, chat: Chat, seconds: float) -> None:
        """Save a slot that has just read the system prompt of a request, in that many seconds."""
        size = self.size.for_tokens(length(chat.tokens))
        saving = self._cache_files.read_cost.writing.seconds_for(size)
        is_cheap = size <= SMALL_BYTES or saving <= _SHARE_OF_A_REQUEST * seconds
        if is_cheap and size <= DISK.allowance.left(self._cache_files.folder.budget):
            await self._save_if_trusted(slots, slot, chat, "system")

    def _is_too_large(self, chat: Chat) -> bool:
        size = self.size.for_tokens(length(chat.tokens))
        return self.size.is_measured and size > self._cache_files.folder.budget

    def _is_wanted(self, chat: Chat) -> bool:
        return length(chat.tokens) >= SHORTEST and not self._is_too_large(chat)

    def _largest(self, chats: Sequence[Chat]) -> int:
        """Return the size of the largest slot, since nothing tells which chat is in which."""
        tokens = [
            length(chat.tokens) + chat.reply_tokens for chat in chats if self._is_wanted(chat)
        ]
        size = self.size.for_tokens(max(tokens)) if tokens else 0
        return min(size, self._cache_files.folder.budget)

    def _may_go_on(self, chats: Sequence[Chat]) -> bool:
        return not self._pauses.is_busy and not self.seconds_until_allowed(chats)

    def _may_write_another(self, size: int) -> bool:
        budget = self._cache_files.folder.budget
        return not self._pauses.is_busy and size <= DISK.allowance.left(budget)

    async def _save_if_trusted(self, slots: Slots, slot: int, chat: Chat, role: str) -> None:
        if slot not in await self._trust.trusted_slots(slots):
            return
        if found := await self._save_slot(slots, slot, [chat], role):
            self._labeller.add(found.file)

    async def _save_slot(
        self, slots: Slots, slot: int, chats: Sequence[Chat], role: str
    ) -> _Saved | None:
        """Have the server write a slot, and return its file if that holds one of these chats."""
        room = self._largest(chats) if self.size.is_measured else 0
        try:
            with ExitStack() as removal:
                path = removal.enter_context(self._cache_files.folder.new_file(room))
                began = time.monotonic()
                status = await slots.act("save", slot, path)
                size = path.stat().st_size
                DISK.allowance.spend(size)
                if status == 200:
                    self._cache_files.read_cost.writing.note_if_large(
                        size, time.monotonic() - began
                    )
                    return self._identify(path, size, chats, role, removal)
        except OSError as error:
            why = f"did not write a prompt cache: {error.strerror or error}"
            record(self._cache_files.fix_id, "warned", why, once=True)
            return None
        if status == slot_files.NOT_SUPPORTED:
            self.is_possible = False
            set_note(self._cache_files.fix_id, _CANNOT_SAVE)
        return None

    def _identify(
        self, path: Path, size: int, chats: Sequence[Chat], role: str, removal: ExitStack
    ) -> _Saved | None:
        """Find the chat that a new file holds. If there is one, the file takes over `removal`."""
        held = slot_files.tokens_in(path)
        named = [(_with_images_of(chat.tokens, held), chat) for chat in reversed(chats)]
        tokens, chat = max(named, key=lambda each: common_length(each[0], each[1].tokens))
        shared = common_length(tokens, chat.tokens)
        if shared < SHORTEST:
            return None
        # A request whose client has left may reach a slot later than it seemed to end.
        if self._trust.has_seen_untrusted and shared < min(len(held), length(chat.tokens)):
            return None
        self.size.note(len(held), size)
        prompt = chat.tokens
        places = [] if self._needs_prefixes else [*chat.checkpoints, length(prompt) - 4]
        facts = {"checkpoints": places, "role": role, "prompt": min(length(prompt), len(held))}
        publish = partial(self._publish, path, tokens, facts, chat, prompt)
        return _Saved(
            chat, SlotFile(self._cache_files, path, size, tokens, removal.pop_all(), publish)
        )

    def _publish(
        self,
        path: Path,
        tokens: bytes,
        facts: dict[str, object],
        chat: Chat,
        prompt: bytes,
        checksum: int,
    ) -> None:
        """Put a finished file into the cache, in place of its chat's earlier turns."""
        if not self.is_possible:
            return
        name = self._cache_files.publish(path, checksum, "slot", tokens, 0, **facts)
        # A new set each time, because the event loop may be reading the old one.
        chat.files = chat.files | {name}
        is_prefix = length(tokens) == length(prompt) - _OPENING_TOKENS
        if facts["role"] == "turn" and not is_prefix:
            chat.files = chat.files - self._remove_earlier_turns(prompt, name)

    async def _save_prompt(self, slots: Slots, whole: _Saved, *, is_final: bool) -> None:
        """Save the prompt without its reply too, for a next turn that words the reply otherwise.

        The slot goes back for that, and then forth again.
        """
        chat = whole.chat
        start = unpack(chat.tokens)[:-_OPENING_TOKENS]
        is_whole = common_length(whole.file.tokens, chat.tokens) > len(start)
        if not (is_whole and self._instance.setup.checkpoints and min(start) >= 0):
            return
        # A prompt that ends at a checkpoint can abort this build. Another ending drops that one.
        other_token = 0 if start[-1] else 1
        await slots.read([*start[:-1], other_token], cached=True)
        slot = await slots.read(start, cached=True)
        if slot is None:
            return
        if is_final or not self._pauses.is_busy:
            await self._save_if_trusted(slots, slot, chat, "turn")
        # The server has only just written this file, so it needs no check.
        if await slots.act("restore", slot, whole.file.path) != 200:
            # A slot that holds just a prompt can abort this build.
            await slots.read(start[:1], cached=False)
        self._saved_tasks[slot] = (await self._trust.trusted_slots(slots)).get(slot)

    def _remove_earlier_turns(self, prompt: bytes, name: str) -> set[str]:
        """Remove the files that the one of this name continues, and return their names."""

        def is_earlier(match: Match) -> bool:
            label = self._cache_files.label(match.name)
            facts = label.facts if label else {}
            is_this_turn = match.shared == match.end == length(prompt) - _OPENING_TOKENS
            is_continued = facts.get("role") == "turn" and match.shared >= facts["prompt"] - NEAR
            return is_continued and match.name != name and not is_this_turn

        earlier = {
            match.name for match in self._cache_files.matches(prompt, "slot") if is_earlier(match)
        }
        for each in earlier:
            self._cache_files.folder.remove(each)
        return earlier


def _with_images_of(prompt: bytes, held: list[int]) -> bytes:
    """Return the tokens that a file has `held`, with the prompt's ids for its images.

    A file does not say which images it holds. The server checks that, so a guess is safe.
    """
    if min(held, default=0) >= 0:
        return pack(held)
    tokens = list(held)
    for index, own in enumerate(unpack(prompt)[: len(held)]):
        if own < 0 or held[index] < 0:
            tokens[index] = own
    return pack(tokens)
