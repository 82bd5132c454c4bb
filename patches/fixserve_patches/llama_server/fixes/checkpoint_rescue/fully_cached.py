"""The prompts that the server may hold to the token, with nothing generated after them.

That is how a reply of one token leaves a slot, and what a checkpoint holds. Such a prompt aborts
build 9222 on a hybrid model. A slightly shorter one takes that slot back to a checkpoint first, as
long as there is one such slot and no other request moves it to the server's RAM cache. Otherwise
only a run without the cache is safe.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Iterable
from weakref import WeakValueDictionary

from fixserve_patches.features.checkpoints.tokens import length, prefix

_REMEMBERED = 16384
# The server takes a checkpoint this far before a prompt's end, and one a micro-batch before that.
_TAIL = 4
_SHORTEST_CHECKPOINT = 64


class FullyCachedPrompts:
    def __init__(self) -> None:
        self._copies: OrderedDict[int, int] = OrderedDict()
        self._locks: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()

    def __contains__(self, prompt: bytes) -> bool:
        return hash(prompt) in self._copies

    def can_take_back(self, prompt: bytes, *, busy: bool) -> bool:
        """Whether to rely on a shorter prompt. If so, its copy is no longer certain."""
        if self._copies[hash(prompt)] > (0 if busy else 1):
            return False
        self._copies[hash(prompt)] = 0
        return True

    def add(self, prompt: bytes, copies: int = 0) -> None:
        """`copies` more are certain. With none, there may be one."""
        self._copies[hash(prompt)] = self._copies.pop(hash(prompt), 0) + copies
        if len(self._copies) > _REMEMBERED:
            self._copies.popitem(last=False)

    def add_checkpoints(self, prompt: bytes, micro_batch: int) -> None:
        """Those that reading `prompt` may leave."""
        for end in (length(prompt) - _TAIL, length(prompt) - _TAIL - micro_batch):
            if end >= _SHORTEST_CHECKPOINT:
                self.add(prefix(prompt, end))

    def forget(self, prompts: Iterable[bytes]) -> None:
        for prompt in prompts:
            self._copies.pop(hash(prompt), None)

    def lock(self, prompt: bytes) -> asyncio.Lock:
        """For twins, of which the second must know how the first has left its slot."""
        return self._locks.setdefault(hash(prompt), asyncio.Lock())
