"""The prompts that the server may hold to the token, with nothing generated after them.

That is how a reply of one token leaves a slot, and what a checkpoint holds. After a longer reply
the slot holds the prompt and all of the reply but its last token. Such a prompt aborts build 9222
on a hybrid model. A slightly shorter one takes that slot back to a checkpoint first, as long as
there is one such slot and no other request moves it to the server's RAM cache. Otherwise only a
run without the cache is safe.
"""

import asyncio
from collections import deque
from typing import NamedTuple
from weakref import WeakValueDictionary

from cachetools import FIFOCache

from fixserve_patches.shared.checkpoints.tokens import length, prefix

_REMEMBERED = 16384
_REMEMBERED_REPLIES = 1024
# The server takes a checkpoint this far before a prompt's end, and one a micro-batch before that.
_TAIL = 4


class _Reply(NamedTuple):
    """A slot after a reply. The server does not tell the reply's tokens, so only lengths count."""

    prompt_hash: int
    prompt_length: int
    slot_lengths: range

    def may_equal(self, prompt: bytes) -> bool:
        """Return whether the slot may hold exactly this prompt."""
        if length(prompt) not in self.slot_lengths:
            return False
        return hash(prefix(prompt, self.prompt_length)) == self.prompt_hash


class FullyCachedPrompts:
    """The set of prompts that one run of a model may hold to the token."""

    def __init__(self) -> None:
        # This has the certain copies of each prompt, by its hash. The latest written stay.
        self._copies: FIFOCache[int, int] = FIFOCache(_REMEMBERED)
        self._replies: deque[_Reply] = deque(maxlen=_REMEMBERED_REPLIES)
        self._locks: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()

    def __contains__(self, prompt: bytes) -> bool:
        if hash(prompt) in self._copies:
            return True
        return any(reply.may_equal(prompt) for reply in self._replies)

    def can_take_back(self, prompt: bytes, *, busy: bool) -> bool:
        """Return whether to rely on a shorter prompt. If so, its copy is no longer certain."""
        replies = [reply for reply in self._replies if reply.may_equal(prompt)]
        certain = [reply for reply in replies if len(reply.slot_lengths) == 1]
        if self._copies.get(hash(prompt), 0) + len(certain) > (0 if busy else 1):
            return False
        for reply in certain:
            self._replies.remove(reply)
        self._copies[hash(prompt)] = 0
        return True

    def add(self, prompt: bytes, copies: int = 0) -> None:
        """Note that so many more `copies` of a prompt are certain. With none, there may be one."""
        self._copies[hash(prompt)] = self._copies.pop(hash(prompt), 0) + copies

    def add_reply(self, prompt: bytes, fewest: int, most: int) -> None:
        """Note that the model has generated between `fewest` and `most` tokens after `prompt`."""
        start = length(prompt)
        slot_lengths = range(start + max(fewest - 1, 1), start + most)
        self._replies.append(_Reply(hash(prompt), start, slot_lengths))

    def add_checkpoints(self, prompt: bytes, micro_batch: int) -> None:
        """Note the checkpoints that the prefill of `prompt` may leave."""
        for end in (length(prompt) - _TAIL, length(prompt) - _TAIL - micro_batch):
            if end > 0:
                self.add(prefix(prompt, end))

    def lock(self, prompt: bytes) -> asyncio.Lock:
        """Return the lock for equal prompts. The second must know how the first left its slot."""
        return self._locks.setdefault(hash(prompt), asyncio.Lock())
