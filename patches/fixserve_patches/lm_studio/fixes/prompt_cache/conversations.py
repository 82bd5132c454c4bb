"""mlx-lm's store of prompt caches, with one entry for each conversation."""

import copy
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from fixserve import record
from fixserve.host.activation import current_settings
from fixserve_patches.mlx.adapter.core import Cache
from fixserve_patches.mlx_lm.adapter.store import Store, remove_entry
from fixserve_patches.mlx_lm.adapter.upstream import caches
from fixserve_patches.shared.checkpoints.store import default_budget
from fixserve_patches.shared.checkpoints.tokens import common_length, length, pack
from fixserve_patches.shared.own_caches import own_caches

# The next turn may lack the end of a prompt, where a template opens the reply or its reasoning.
_OPENING_TOKENS = 8
_REQUESTS_IN_FLIGHT = 32


@dataclass(eq=False)
class _Turn:
    """An entry of the store.

    Its `checkpoints` hold, by position and then by index, the layers of earlier turns that
    trimming cannot give back.
    """

    model: object
    tokens: list[int]
    packed: bytes
    prompt_length: int
    cache: Cache
    checkpoints: dict[int, dict[int, Any]] = field(default_factory=dict)

    @property
    def cache_bytes(self) -> int:
        return sum(layer.nbytes for layer in self.cache)

    @property
    def checkpoint_bytes(self) -> int:
        return sum(layer.nbytes for saved in self.checkpoints.values() for layer in saved.values())

    def continues(self, earlier: "_Turn", shared: int) -> bool:
        """Return whether this turn follows an earlier one, with which it shares so many tokens."""
        is_longer = self.prompt_length > earlier.prompt_length + _OPENING_TOKENS
        may_lack = _OPENING_TOKENS if is_longer else 0
        return shared >= earlier.prompt_length - may_lack

    def take_over(self, earlier: "_Turn", shared: int) -> None:
        """Keep as checkpoints those layers of an earlier turn that cannot be trimmed."""
        fixed = {index for index, layer in enumerate(self.cache) if not layer.is_trimmable()}
        if not fixed:
            return
        for position, saved in earlier.checkpoints.items():
            if position <= shared and saved.keys() == fixed:
                self.checkpoints[position] = saved
        if shared == len(earlier.tokens) < len(self.tokens):
            self.checkpoints[shared] = {index: earlier.cache[index] for index in fixed}
        while len(self.checkpoints) > 1 and self.checkpoint_bytes > self.cache_bytes:
            del self.checkpoints[min(self.checkpoints)]

    def restore(self, position: int) -> Cache | None:
        """Return a copy of the cache as it was at a checkpoint, or None if it cannot go back."""
        saved = self.checkpoints[position]
        excess = len(self.tokens) - position
        cache = copy.deepcopy([saved.get(index, own) for index, own in enumerate(self.cache)])
        rows = [layer for index, layer in enumerate(cache) if index not in saved]
        if rows and caches.trim_prompt_cache(rows, excess) != excess:
            return None
        return cache


class Conversations:
    """Stands in for the store, and lets each turn take the place of the one before it."""

    def __init__(self, store: Store, fix_id: str) -> None:
        self._store = store
        self._fix_id = fix_id
        self._turns: list[_Turn] = []
        self._prompts: deque[bytes] = deque(maxlen=_REQUESTS_IN_FLIGHT)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def __len__(self) -> int:
        return len(self._turns)

    @property
    def nbytes(self) -> int:
        return sum(turn.cache_bytes + turn.checkpoint_bytes for turn in self._turns)

    def fetch_nearest_cache(self, model: object, tokens: list[int]) -> tuple[Any, list[int]]:
        """Return the best cache for a prompt, and the tokens that are left to read."""
        prompt = pack(tokens)
        self._prompts.append(prompt)
        cache, rest = self._store.fetch_nearest_cache(model, tokens)
        # An exact hit that cannot be trimmed leaves no token to run.
        is_usable = rest or caches.can_trim_prompt_cache(cache or [])
        held = len(tokens) - len(rest) if is_usable else 0
        usable = [
            (position, turn)
            for turn, shared in self._sharing(model, prompt)
            for position in turn.checkpoints
            if held < position <= min(shared, len(tokens) - 1)
        ]
        if not usable:
            return cache, rest
        position, turn = max(usable, key=lambda each: each[0])
        restored = turn.restore(position)
        return (restored, tokens[position:]) if restored else (cache, rest)

    def insert_cache(
        self, model: object, tokens: list[int], prompt_cache: Cache, **options: object
    ) -> None:
        """Store a cache, in place of those of the turns that it continues."""
        packed = pack(tokens)
        prompts = (length(prompt) for prompt in self._prompts if packed.startswith(prompt))
        new = _Turn(model, list(tokens), packed, max(prompts, default=len(tokens)), prompt_cache)
        if self._prompts and self._prompts[-1].startswith(packed):  # a prompt that is being read
            new.prompt_length = len(tokens)
        for earlier, shared in self._sharing(model, packed):
            if new.continues(earlier, shared):
                new.take_over(earlier, shared)
                self._remove(earlier)
                record(self._fix_id, "repaired", "dropped the copy of an earlier turn")
        self.trim_to(n_sequences=self._store.max_size - 1)
        self._store.insert_cache(model, tokens, prompt_cache, **options)
        self._turns.append(new)
        limit = current_settings().checkpoint_bytes
        if limit is None:
            limit = max(default_budget(), new.cache_bytes + new.checkpoint_bytes)
        self.trim_to(n_bytes=limit)

    def trim_to(self, *, n_sequences: int | None = None, n_bytes: int | None = None) -> None:
        """Remove the oldest entries, until no more than so many entries and bytes are left."""
        while self._turns and n_sequences is not None and len(self) > n_sequences:
            self._remove(self._turns[0])
        while self._turns and n_bytes is not None and self.nbytes > n_bytes:
            self._remove(self._turns[0])

    def evict_all_but(self, prompts: list[list[int]]) -> None:
        """Keep only the entries that these prompts would go on from."""
        packed_prompts = [pack(prompt) for prompt in prompts]
        kept = own_caches([turn.packed for turn in self._turns], packed_prompts)
        for turn in list(self._turns):
            if turn.packed not in kept:
                self._remove(turn)

    def _sharing(self, model: object, packed: bytes) -> list[tuple[_Turn, int]]:
        """Return each entry of a model, with the length of the prefix that it shares."""
        turns = [turn for turn in self._turns if turn.model == model]
        return [(turn, common_length(turn.packed, packed)) for turn in turns]

    def _remove(self, turn: _Turn) -> None:
        self._turns.remove(turn)
        remove_entry(self._store, turn.model, turn.tokens)
