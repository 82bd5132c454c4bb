"""Writes the slots of one instance to disk, within a bound on how often."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from fixserve import record, set_note
from fixserve.gateway.backend import ChildClient
from fixserve_patches.features.checkpoints.plan import NEAR
from fixserve_patches.features.checkpoints.tokens import common_length, length, pack, unpack
from fixserve_patches.features.disk.shelf import SHORTEST, Match, Shelf
from fixserve_patches.llama_server.adapter import slot_files
from fixserve_patches.llama_server.adapter.instance import Instance
from fixserve_patches.llama_server.adapter.prompts import prompt_of
from fixserve_patches.llama_server.adapter.slot_files import Slots
from fixserve_patches.llama_server.adapter.slot_trust import trust_by_model
from fixserve_patches.llama_server.fixes.disk_cache.chats import Chat

_HOUR = 3600
# A file is always written anew when its conversation has grown by this much.
_GROWTH = 1.25
# The next turn may lack the end of a prompt, where a template opens the reply.
_OPENING_TOKENS = 8
_CANNOT_SAVE = "Writes nothing, as this build saves no slot while it has a projector."


class Saver:
    """Where files hold no checkpoints, a model that `needs_prefixes` gets a file for each."""

    def __init__(
        self, link: ChildClient, instance: Instance, shelf: Shelf, *, needs_prefixes: bool
    ) -> None:
        self._link, self._instance, self._shelf = link, instance, shelf
        self._needs_prefixes = needs_prefixes
        self._trust = trust_by_model(link)[instance.name]
        self._saved_tasks: dict[int, int | None] = {}
        self._written: deque[tuple[float, int]] = deque()
        self.bytes_per_token = 0.0
        self.is_possible = True

    async def save(self, chats: Sequence[Chat], *, in_any_case: bool) -> None:
        """Those of them that are still in a slot."""
        for chat in chats:
            if (call := chat.untokenized) is not None:
                chat.tokens = pack((await prompt_of(self._link, call, blame=False)).tokens)
                chat.untokenized = None
        if not (due := [chat for chat in chats if self._is_due(chat, in_any_case)]):
            return
        slots, saved = Slots(self._link, self._instance, chats[-1].headers), []
        for slot, task in (await self._trust.trusted_slots(slots)).items():
            if task is not None and task == self._saved_tasks.get(slot):
                continue
            if found := await self._save_slot(slots, slot, chats):
                self._saved_tasks[slot] = task
                saved.append(found)
        for chat, name in saved if self._needs_prefixes else ():
            await self._save_prompt(slots, chat, name)
        for chat, name in saved:
            self._remove_earlier_turns(chat, name)
        for chat in due:
            chat.stop_waiting()

    async def save_if_trusted(self, slots: Slots, slot: int, chat: Chat, role: str) -> None:
        """Save a slot that has just read a prefix of this chat's prompt."""
        if slot in await self._trust.trusted_slots(slots):
            await self._save_slot(slots, slot, [chat], role)

    async def _save_slot(
        self, slots: Slots, slot: int, chats: Sequence[Chat], role: str = "turn"
    ) -> tuple[Chat, str] | None:
        """Returns its chat, and the name of its file."""
        size = int(self.bytes_per_token * max(length(chat.tokens) for chat in chats))
        try:
            with self._shelf.folder.new_file(size) as path:
                if (status := await slots.act("save", slot, path)) == 200:
                    return await asyncio.to_thread(self._publish, path, chats, role)
        except OSError as error:
            why = f"did not write a prompt cache: {error.strerror}"
            record(self._shelf.fix_id, "warned", why, once=True)
            return None
        if status == slot_files.NOT_SUPPORTED:
            self.is_possible = False
            set_note(self._shelf.fix_id, _CANNOT_SAVE)
        return None

    def _publish(self, path: Path, chats: Sequence[Chat], role: str) -> tuple[Chat, str] | None:
        held, size = slot_files.tokens_in(path), path.stat().st_size
        self._written.append((time.monotonic(), size))
        named = [(_with_images_of(chat.tokens, held), chat) for chat in reversed(chats)]
        tokens, chat = max(named, key=lambda each: common_length(each[0], each[1].tokens))
        shared = common_length(tokens, chat.tokens)
        if shared < SHORTEST or not self.is_possible:
            return None
        # A request whose client has left may reach a slot later than it seemed to end.
        if self._trust.has_seen_untrusted and shared < min(len(held), length(chat.tokens)):
            return None
        self.bytes_per_token = size / len(held)
        places = [] if self._needs_prefixes else [*chat.checkpoints, length(chat.tokens) - 4]
        facts = {"checkpoints": places, "role": role, "prompt": min(length(chat.tokens), len(held))}
        chat.files.add(name := self._shelf.publish(path, "slot", tokens, 0, **facts))
        return chat, name

    async def _save_prompt(self, slots: Slots, chat: Chat, whole: str) -> None:
        """For a next turn that words the reply otherwise. The slot goes back, and forth again."""
        label, start = self._shelf.label(whole), unpack(chat.tokens)[:-_OPENING_TOKENS]
        is_whole = label and common_length(label.tokens, chat.tokens) > len(start)
        if not (is_whole and self._instance.setup.checkpoints and min(start) >= 0):
            return
        # A prompt that ends at a checkpoint can abort this build. Another ending drops that one.
        await slots.read([*start[:-1], int(not start[-1])], cached=True)
        if (slot := await slots.read(start, cached=True)) is not None:
            await self.save_if_trusted(slots, slot, chat, "turn")
            try:
                await asyncio.to_thread(self._shelf.check, whole)
                await slots.act("restore", slot, self._shelf.folder.path / whole)
            except OSError:  # a slot that holds just a prompt can abort this build
                await slots.read(start[:1], cached=False)
            self._saved_tasks[slot] = (await self._trust.trusted_slots(slots)).get(slot)

    def _is_due(self, chat: Chat, in_any_case: bool) -> bool:
        while self._written and self._written[0][0] < time.monotonic() - _HOUR:
            self._written.popleft()
        size, budget = self.bytes_per_token * length(chat.tokens), self._shelf.folder.budget
        if length(chat.tokens) < SHORTEST or size > budget:
            chat.stop_waiting()
            return False
        on_disk = max((m.shared for m in self._shelf.matches(chat.tokens, "slot")), default=0)
        is_affordable = sum(written for _, written in self._written) + size <= budget
        return in_any_case or is_affordable or length(chat.tokens) >= _GROWTH * on_disk

    def _remove_earlier_turns(self, chat: Chat, name: str) -> None:
        def is_earlier(match: Match) -> bool:
            facts = label.facts if (label := self._shelf.label(match.name)) else {}
            is_this_turn = match.shared == match.end == length(chat.tokens) - _OPENING_TOKENS
            is_continued = facts.get("role") == "turn" and match.shared >= facts["prompt"] - NEAR
            return is_continued and match.name != name and not is_this_turn

        for match in filter(is_earlier, self._shelf.matches(chat.tokens, "slot")):
            self._shelf.folder.remove(match.name)
            chat.files.discard(match.name)


def _with_images_of(prompt: bytes, held: list[int]) -> bytes:
    """A file does not say which images it holds. The server checks that, so a guess is safe."""
    if min(held, default=0) >= 0:
        return pack(held)
    own = unpack(prompt)[: len(held)]
    return pack(
        [*(a if b < 0 or a < 0 else b for a, b in zip(own, held, strict=False)), *held[len(own) :]]
    )
