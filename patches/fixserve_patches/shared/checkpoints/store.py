"""Keeps checkpoints within a byte budget.

A model's state has two parts. Full-attention rows can be trimmed back to any position, so a
conversation keeps them once, as its body. Recurrent and sliding-window state cannot, so each
checkpoint holds a copy of that alone. A body and one of its checkpoints give the whole state.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakSet

from fixserve_patches.shared.checkpoints.tokens import common_length, length, prefix
from fixserve_patches.shared.memory.budget import physical_memory
from fixserve_patches.shared.memory.newest import newest_of

_MAX_CONVERSATIONS = 64
_PROTECTED_SYSTEM_PROMPTS = 4
# What has a higher rank is evicted later, whatever it saves.
_LOWEST_RANK = 0
_SYSTEM_RANK = 1
_NEWEST_RANK = 2
_OPEN_RANK = 3
# How likely a conversation is to go back to one earlier turn, against going on from its end.
_CHANCE_OF_AN_EDIT = 0.05


def default_budget() -> int:
    """Return an eighth of the machine's memory."""
    return physical_memory() // 8


@dataclass(eq=False)
class Saved:
    """A checkpoint or a body. A checkpoint fits only a body of its `kind`, such as quantised."""

    state: Any
    nbytes: int
    kind: Hashable = None


@dataclass(eq=False)
class Conversation:
    """A prompt's saved states.

    `anchor` is the position of the checkpoint that its next turn starts from. A later conversation
    that shares all tokens up to there takes its place.
    """

    model: Hashable
    tokens: bytes
    checkpoints: dict[int, Saved] = field(default_factory=dict)
    body: Saved | None = None
    anchor: int = 0
    is_system: bool = False
    used: int = 0


class _Candidate(NamedTuple):
    """A conversation's checkpoint at `position`, or all of it, that could be evicted.

    Its `value` is the tokens that it saves for each byte, which fades with age.
    """

    rank: int
    value: float
    conversation: Conversation
    position: int | None = None


class CheckpointStore:
    """Holds conversations with their checkpoints, and evicts what saves the least."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._own_budget = budget
        self._clock = 0
        self._kept: list[Conversation] = []
        # Those still being read belong to their requests, and go when a request is cancelled.
        self._open: WeakSet[Conversation] = WeakSet()
        # This is called with each conversation that has got its body, before any is evicted for it.
        self.on_kept: Callable[[Conversation], object] = lambda _: None

    @property
    def nbytes(self) -> int:
        """The bytes of all bodies and checkpoints. One that is shared counts once."""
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
        total = 0
        for conversation in self.newest:
            needed = (conversation.body, conversation.checkpoints.get(conversation.anchor))
            total += sum(saved.nbytes for saved in needed if saved is not None)
        return total

    def positions(self, model: Hashable, prompt: bytes) -> list[int]:
        """Return the positions of all the checkpoints that `prompt` could start from."""
        return sorted({position for _, position in self._usable(model, prompt)})

    def nearest(
        self, model: Hashable, prompt: bytes, at_most: float = math.inf
    ) -> tuple[Conversation, int] | None:
        """Return the last checkpoint that `prompt` shares, short of its final token."""
        found = [usable for usable in self._usable(model, prompt) if usable[1] <= at_most]
        if not found:
            return None
        # Between equals, the smaller body is quicker to restore.
        best = max(found, key=lambda item: (item[1], -_body_bytes(item[0])))
        self._touch(best[0])
        for conversation, position in found:
            if conversation.is_system and position == conversation.anchor:
                conversation.used = self._clock
        return best

    def longest_shared(self, model: Hashable, prompt: bytes) -> int:
        """Return the length of the longest prefix that `prompt` shares with a conversation."""
        return max((shared for _, shared in self._sharing(model, prompt)), default=0)

    def begin(self, model: Hashable, prompt: bytes) -> Conversation:
        """Open a conversation, with the checkpoints that its prompt shares with others."""
        opened = Conversation(model, prompt)
        for conversation, shared in self._sharing(model, prompt):
            for position, saved in conversation.checkpoints.items():
                if position <= shared:
                    opened.checkpoints.setdefault(position, saved)
        self._touch(opened)
        self._open.add(opened)
        return opened

    def add(self, conversation: Conversation, position: int, checkpoint: Saved) -> None:
        """Give an open conversation a checkpoint."""
        conversation.checkpoints[position] = checkpoint
        self._evict()

    def keep_system_prompt(self, conversation: Conversation, position: int, body: Saved) -> None:
        """Give the checkpoint at `position` a body of its own, so that it outlives every chat."""
        checkpoint = conversation.checkpoints.get(position)
        if checkpoint is None:
            return
        tokens = prefix(conversation.tokens, position)
        self._kept = [kept for kept in self._kept if not (kept.is_system and kept.tokens == tokens)]
        system = Conversation(
            model=conversation.model,
            tokens=tokens,
            checkpoints={position: checkpoint},
            body=body,
            anchor=position,
            is_system=True,
            used=self._clock,
        )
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
        conversation.checkpoints = usable
        conversation.body = body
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
        """Evict down to `nbytes`, and then leave room for `coming` more.

        The store's own budget holds too. With `adds_newest_rows`, the newest bodies come on top.
        """
        own_budget = self._own_budget
        if adds_newest_rows:
            own_budget += max(coming, self.newest_nbytes)
        self.budget = max(min(nbytes, own_budget), 0)
        self._evict()
        self.budget = max(min(nbytes + coming, own_budget), 0)

    def discard(self, conversation: Conversation) -> None:
        """Forget a conversation, whether it is open or kept."""
        self._open.discard(conversation)
        if conversation in self._kept:
            self._kept.remove(conversation)

    def clear(self) -> None:
        """Forget all conversations, and the checkpoints of those that are open."""
        for conversation in self._open:
            conversation.checkpoints.clear()
        self._kept.clear()

    def _touch(self, conversation: Conversation) -> None:
        self._clock += 1
        conversation.used = self._clock

    def _sharing(self, model: Hashable, prompt: bytes) -> Iterator[tuple[Conversation, int]]:
        """Yield each of a model's conversations, with the number of tokens that it shares."""
        for conversation in self._kept:
            if conversation.model == model:
                yield conversation, common_length(conversation.tokens, prompt)

    def _usable(self, model: Hashable, prompt: bytes) -> Iterator[tuple[Conversation, int]]:
        """Yield the conversation and position of each checkpoint that a prompt can start from."""
        for conversation, shared in self._sharing(model, prompt):
            last = min(shared, length(prompt) - 1)
            for position in conversation.checkpoints:
                if position <= last:
                    yield conversation, position

    def _evict(self) -> None:
        while len(self._kept) > _MAX_CONVERSATIONS:
            self._kept.remove(min(self._kept, key=lambda conversation: conversation.used))
        for conversation in list(self._kept):
            if conversation.body is not None and conversation.body.nbytes > self.budget:
                self._kept.remove(conversation)
        while self.nbytes > self.budget:
            least = min(self._candidates(), key=lambda each: (each.rank, each.value))
            if least.position is None:
                least.conversation.checkpoints.clear()
                self._kept = [kept for kept in self._kept if kept is not least.conversation]
            else:
                self._evict_checkpoint(least.position, least.conversation)

    def _evict_checkpoint(self, position: int, holder: Conversation) -> None:
        """Take a checkpoint from all conversations that share it."""
        evicted = holder.checkpoints[position]
        for conversation in (*self._kept, *self._open):
            if conversation.checkpoints.get(position) is evicted:
                del conversation.checkpoints[position]

    def _candidates(self) -> Iterator[_Candidate]:
        """Yield each conversation and each checkpoint that could be evicted."""
        conversations = [*self._kept, *self._open]
        # The next turn needs a conversation's anchor, so that goes only with the conversation.
        anchors = {_anchor_checkpoint(conversation) for conversation in conversations}
        ranks = self._ranks()
        for conversation in conversations:
            if conversation.checkpoints or conversation.body is not None:
                others = [other for other in conversations if other is not conversation]
                value = _value_of(conversation, _held_by(others), anchors) / self._age(conversation)
                yield _Candidate(ranks.get(conversation, _LOWEST_RANK), value, conversation)
        yield from self._checkpoint_candidates(conversations, anchors)

    def _checkpoint_candidates(
        self, conversations: list[Conversation], anchors: set[Saved | None]
    ) -> list[_Candidate]:
        """Return the checkpoints for edits, each at the highest value that it has for anybody."""
        best: dict[Saved, _Candidate] = {}
        for conversation in conversations:
            age = self._age(conversation)
            previous = 0
            for position, saved in sorted(conversation.checkpoints.items()):
                value = _CHANCE_OF_AN_EDIT * (position - previous) / max(saved.nbytes, 1) / age
                previous = position
                if saved not in anchors and (saved not in best or value >= best[saved].value):
                    best[saved] = _Candidate(_LOWEST_RANK, value, conversation, position)
        return list(best.values())

    def _ranks(self) -> dict[Conversation, int]:
        """Return the rank of each conversation that is above the lowest."""
        systems = [kept for kept in self._kept if kept.is_system]
        systems.sort(key=lambda conversation: conversation.used, reverse=True)
        ranks = dict.fromkeys(systems[:_PROTECTED_SYSTEM_PROMPTS], _SYSTEM_RANK)
        for conversation in self.newest:
            ranks[conversation] = _NEWEST_RANK
        for conversation in self._open:
            ranks[conversation] = _OPEN_RANK
        return ranks

    def _age(self, conversation: Conversation) -> int:
        return 1 + self._clock - conversation.used


def _value_of(
    conversation: Conversation, held_by_others: set[Saved], anchors: set[Saved | None]
) -> float:
    """Return the tokens that only this conversation saves, for each byte that only it needs."""
    checkpoints = conversation.checkpoints
    shared = [position for position, saved in checkpoints.items() if saved in held_by_others]
    tokens = max(checkpoints, default=0) - max(shared, default=0)
    own = _held_by([conversation]) - held_by_others
    needed = [saved for saved in own if saved is conversation.body or saved in anchors]
    return tokens / max(sum(saved.nbytes for saved in needed), 1)


def _anchor_checkpoint(conversation: Conversation) -> Saved | None:
    """Return the checkpoint at the anchor, or the last so far of a conversation that is open."""
    position = conversation.anchor or max(conversation.checkpoints, default=0)
    return conversation.checkpoints.get(position)


def _body_bytes(conversation: Conversation) -> int:
    return conversation.body.nbytes if conversation.body else 0


def _held_by(conversations: list[Conversation]) -> set[Saved]:
    """Return all bodies and checkpoints of these conversations."""
    held: set[Saved] = set()
    for conversation in conversations:
        held.update(conversation.checkpoints.values())
        if conversation.body is not None:
            held.add(conversation.body)
    return held
