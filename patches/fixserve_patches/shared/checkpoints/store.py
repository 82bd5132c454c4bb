"""Keeps checkpoints within a byte budget.

A model's state has two parts. Full-attention rows can be trimmed back to any position, so a
conversation keeps them once, as its body. Recurrent and sliding-window state cannot, so each
checkpoint holds a copy of that alone. A body and one of its checkpoints give the whole state.
"""

import math
import os
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from fixserve_patches.shared.checkpoints.tokens import common_length, length, prefix
from fixserve_patches.shared.memory.newest import newest_of

_MAX_CONVERSATIONS = 64
_PROTECTED_SYSTEM_PROMPTS = 4
# What has a higher rank is evicted later, whatever it saves.
_SYSTEM_RANK, _NEWEST_RANK, _OPEN_RANK = 1, 2, 3
# How likely a conversation is to go back to one earlier turn, against going on from its end.
_CHANCE_OF_AN_EDIT = 0.05


def default_budget() -> int:
    """An eighth of the machine's memory."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 8


@dataclass(eq=False)
class Saved:
    """A checkpoint fits only a body of its `kind`, such as quantised or not."""

    state: Any
    nbytes: int
    kind: Hashable = None


@dataclass(eq=False)
class Conversation:
    """A prompt's saved states. One that shares all up to `anchor`, the last, takes its place."""

    model: Hashable
    tokens: bytes
    checkpoints: dict[int, Saved] = field(default_factory=dict)
    body: Saved | None = None
    anchor: int = 0
    is_system: bool = False
    used: int = 0


class CheckpointStore:
    def __init__(self, budget: int) -> None:
        self.budget = self._own_budget = budget
        self._clock = 0
        self._kept: list[Conversation] = []
        # Those still being read belong to their requests, and go when a request is cancelled.
        self._open: WeakSet[Conversation] = WeakSet()
        # Called with each conversation that has got its body, before any is evicted for it.
        self.on_kept: Callable[[Conversation], object] = lambda _: None

    @property
    def nbytes(self) -> int:
        return sum(saved.nbytes for saved in _held_by([*self._kept, *self._open]))

    @property
    def tokens(self) -> list[bytes]:
        """The tokens of each conversation that is kept."""
        return [conversation.tokens for conversation in self._kept]

    @property
    def newest(self) -> list[Conversation]:
        """The conversations that go last."""
        return newest_of(kept for kept in self._kept if not kept.is_system)

    @property
    def newest_nbytes(self) -> int:
        """The bytes that their next turns need: each one's body and last checkpoint."""
        needed = [saved for c in self.newest for saved in (c.body, c.checkpoints.get(c.anchor))]
        return sum(saved.nbytes for saved in needed if saved is not None)

    def positions(self, model: Hashable, prompt: bytes) -> list[int]:
        """Of all the checkpoints that `prompt` could start from."""
        return sorted({position for _, position in self._usable(model, prompt)})

    def nearest(
        self, model: Hashable, prompt: bytes, at_most: float = math.inf
    ) -> tuple[Conversation, int] | None:
        """The last checkpoint that `prompt` shares, short of its final token."""
        found = [usable for usable in self._usable(model, prompt) if usable[1] <= at_most]
        if not found:
            return None
        # Between equals, the smaller body is quicker to restore.
        best = max(found, key=lambda item: (item[1], -(item[0].body or Saved(None, 0)).nbytes))
        self._touch(best[0])
        for conversation, position in found:
            if conversation.is_system and position == conversation.anchor:
                conversation.used = self._clock
        return best

    def longest_shared(self, model: Hashable, prompt: bytes) -> int:
        return max((shared for _, shared in self._sharing(model, prompt)), default=0)

    def begin(self, model: Hashable, prompt: bytes) -> Conversation:
        """Open a conversation, with the checkpoints that its prompt shares with others."""
        opened = Conversation(model, prompt)
        for conversation, shared in self._sharing(model, prompt):
            for at in (at for at in conversation.checkpoints if at <= shared):
                opened.checkpoints.setdefault(at, conversation.checkpoints[at])
        self._touch(opened)
        self._open.add(opened)
        return opened

    def add(self, conversation: Conversation, position: int, checkpoint: Saved) -> None:
        conversation.checkpoints[position] = checkpoint
        self._evict()

    def keep_system_prompt(self, conversation: Conversation, position: int, body: Saved) -> None:
        """Give the checkpoint at `position` a body of its own, so that it outlives every chat."""
        if checkpoint := conversation.checkpoints.get(position):
            tokens = prefix(conversation.tokens, position)
            self._kept = [c for c in self._kept if not (c.is_system and c.tokens == tokens)]
            system = Conversation(conversation.model, tokens, {position: checkpoint}, body)
            system.anchor, system.is_system, system.used = position, True, self._clock
            self._kept.append(system)
            self.on_kept(system)
            self._evict()

    def finish(self, conversation: Conversation, covered: int, body: Saved) -> None:
        """Keep a conversation, whose `body` holds its first `covered` tokens."""
        self.discard(conversation)
        taken = conversation.checkpoints.items()
        usable = {at: saved for at, saved in taken if at <= covered and saved.kind == body.kind}
        if not usable:
            return
        conversation.checkpoints, conversation.body = usable, body
        conversation.anchor = conversation.anchor or max(usable)
        conversation.tokens = prefix(conversation.tokens, covered)
        for earlier, shared in list(self._sharing(conversation.model, conversation.tokens)):
            is_alike = earlier.body is None or earlier.body.kind == body.kind
            if is_alike and not earlier.is_system and shared >= earlier.anchor:
                self._kept.remove(earlier)
        self._kept.append(conversation)
        self.on_kept(conversation)
        self._evict()

    def limit_to(self, nbytes: int, *, coming: int = 0, adds_newest_rows: bool = False) -> None:
        """Evicts down to `nbytes`, and then leaves room for `coming` more.

        The store's own budget holds too. With `adds_newest_rows`, the newest bodies come on top.
        """
        own_budget = self._own_budget
        if adds_newest_rows:
            own_budget += max(coming, self.newest_nbytes)
        self.budget = max(min(nbytes, own_budget), 0)
        self._evict()
        self.budget = max(min(nbytes + coming, own_budget), 0)

    def discard(self, conversation: Conversation) -> None:
        self._open.discard(conversation)
        if conversation in self._kept:
            self._kept.remove(conversation)

    def clear(self) -> None:
        for conversation in self._open:
            conversation.checkpoints.clear()
        self._kept.clear()

    def _touch(self, conversation: Conversation) -> None:
        self._clock += 1
        conversation.used = self._clock

    def _sharing(self, model: Hashable, prompt: bytes) -> Iterator[tuple[Conversation, int]]:
        for conversation in self._kept:
            if conversation.model == model:
                yield conversation, common_length(conversation.tokens, prompt)

    def _usable(self, model: Hashable, prompt: bytes) -> Iterator[tuple[Conversation, int]]:
        for conversation, shared in self._sharing(model, prompt):
            last = min(shared, length(prompt) - 1)
            yield from ((conversation, at) for at in conversation.checkpoints if at <= last)

    def _evict(self) -> None:
        while len(self._kept) > _MAX_CONVERSATIONS:
            self._kept.remove(min(self._kept, key=lambda conversation: conversation.used))
        for conversation in list(self._kept):
            if conversation.body is not None and conversation.body.nbytes > self.budget:
                self._kept.remove(conversation)
        while self.nbytes > self.budget:
            _, conversation, position = min(self._candidates(), key=lambda item: item[0])
            if position is None:
                conversation.checkpoints.clear()
                self._kept = [other for other in self._kept if other is not conversation]
                continue
            evicted = conversation.checkpoints[position]
            for other in (*self._kept, *self._open):
                if other.checkpoints.get(position) is evicted:
                    del other.checkpoints[position]

    def _candidates(self) -> Iterator[tuple[tuple[int, float], Conversation, int | None]]:
        """Each thing that could go, with its worth: tokens saved for each byte, fading with age."""
        everyone = [*self._kept, *self._open]
        systems = sorted((c for c in self._kept if c.is_system), key=lambda c: -c.used)
        ranks = dict.fromkeys(systems[:_PROTECTED_SYSTEM_PROMPTS], _SYSTEM_RANK)
        ranks |= dict.fromkeys(self.newest, _NEWEST_RANK)
        ranks |= dict.fromkeys(self._open, _OPEN_RANK)
        # The next turn needs a conversation's anchor, so that goes only with the conversation.
        anchors = {c.checkpoints.get(c.anchor or max(c.checkpoints, default=0)) for c in everyone}
        worth: dict[Saved, tuple[float, Conversation, int]] = {}
        for conversation in everyone:
            age, previous = 1 + self._clock - conversation.used, 0
            for position, saved in sorted(conversation.checkpoints.items()):
                value = _CHANCE_OF_AN_EDIT * (position - previous) / max(saved.nbytes, 1) / age
                if saved not in anchors and value >= worth.get(saved, (0.0,))[0]:
                    worth[saved] = (value, conversation, position)
                previous = position
            others = _held_by([other for other in everyone if other is not conversation])
            shared = (at for at, saved in conversation.checkpoints.items() if saved in others)
            tokens = max(conversation.checkpoints, default=0) - max(shared, default=0)
            needed = (_held_by([conversation]) - others) & {conversation.body, *anchors}
            value = tokens / max(sum(saved.nbytes for saved in needed), 1) / age
            if conversation.checkpoints or conversation.body is not None:
                yield (ranks.get(conversation, 0), value), conversation, None
        for value, conversation, position in worth.values():
            yield (0, value), conversation, position


def _held_by(conversations: list[Conversation]) -> set[Saved]:
    held = {saved for c in conversations for saved in c.checkpoints.values()}
    return held | {c.body for c in conversations if c.body is not None}
