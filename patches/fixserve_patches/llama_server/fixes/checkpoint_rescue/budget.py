"""Keeps llama-server's checkpoints within `checkpoint_bytes`, by the flags that it starts with.

The server counts checkpoints for each slot, and drops the oldest. So the budget becomes a count.
"""

from typing import NamedTuple

from fixserve import records
from fixserve_patches.llama_server.adapter import ram_cache
from fixserve_patches.llama_server.adapter.checkpoint_size import checkpoint_bytes, slots_in
from fixserve_patches.llama_server.adapter.flags import Flags
from fixserve_patches.llama_server.adapter.instance import Instance
from fixserve_patches.llama_server.adapter.model_paths import is_router, models_of
from fixserve_patches.llama_server.adapter.setup import CHECKPOINTS, USUAL_CHECKPOINTS
from fixserve_patches.llama_server.adapter.version import is_numbered
from fixserve_patches.llama_server.backend import LlamaServer
from fixserve_patches.shared.checkpoints.store import default_budget

_USUAL_LOADED_MODELS = 4
_MIB = 2**20
# What one prompt leaves on the bare server: two near its end, and on later builds one each at the
# first and the last message of the user.
_BARE_ON_NUMBERED_BUILDS = 2
_BARE_ON_LATER_BUILDS = 4
# A prompt's checkpoints go into the RAM cache with it, and must leave room for other prompts.
_SHARE_OF_RAM_CACHE = 4
# Later builds thin a full list out to one in 8192 tokens, which spares the system prompt's. A long
# list is better off keeping its recent turns.
_LONG_LIST = 16
_KEEP_RECENT_TURNS = {"LLAMA_ARG_CHECKPOINT_MIN_SPACING_NT": "64"}


class CheckpointSize(NamedTuple):
    """The bytes of `each` of a model's checkpoints, and the number of `slots` that keep them."""

    each: int
    slots: int


class Budget:
    """The memory for checkpoints, of which a router's loaded models get equal shares."""

    def __init__(self, backend: LlamaServer, configured: int | None) -> None:
        self._backend = backend
        self._is_configured = configured is not None
        self._total = default_budget() if configured is None else configured
        self.loaded_models = 1
        is_older = is_numbered(backend.version)
        self._bare = _BARE_ON_NUMBERED_BUILDS if is_older else _BARE_ON_LATER_BUILDS
        self._user_has_a_count = backend.flags.value(CHECKPOINTS) is not None
        self._user_has_a_ram_cache = backend.flags.value(ram_cache.FLAG) is not None

    def bound_at_start(self) -> None:
        """Set the flags for the first start, for the models whose files can be found."""
        flags = self._backend.flags
        sizes = [
            max(self._size_for(str(file), model.flags) for file in model.files)
            for model in models_of(flags, self._backend.variables)
            if model.files
        ]
        with_checkpoints = [size for size in sizes if size.each]
        if with_checkpoints and is_router(flags):
            loaded = flags.number("--models-max MODELS_MAX", _USUAL_LOADED_MODELS)
            at_most = loaded if loaded > 0 else len(with_checkpoints)
            self.loaded_models = min(at_most, len(with_checkpoints))
        count = flags.number(CHECKPOINTS, USUAL_CHECKPOINTS)
        if with_checkpoints:
            count = self.bound(with_checkpoints, is_only_kind=len(with_checkpoints) == len(sizes))
        if count >= _LONG_LIST:
            self._backend.add_defaults(_KEEP_RECENT_TURNS)

    def bound(self, sizes: list[CheckpointSize], *, is_only_kind: bool = True) -> int:
        """Set the flags for the next start, and return the count. A router has one for all.

        The RAM cache is left alone unless these are the `only_kind` of model that it may serve.
        """
        backend = self._backend
        own = backend.flags.number(CHECKPOINTS, USUAL_CHECKPOINTS)
        if not self._is_configured:
            # No model may lose checkpoints over a larger one that nobody loads.
            count = min(own, max(map(self.allowed, sizes)))
            if count < own and is_router(backend.flags):
                # Unlike a flag, a variable gives way to a model's preset.
                backend.add_defaults({"LLAMA_ARG_CTX_CHECKPOINTS": str(count)})
            elif count < own:
                backend.add_arguments("--ctx-checkpoints", str(count))
            return count
        count = min(own, *map(self.allowed, sizes))
        if is_only_kind and not self._user_has_a_ram_cache:
            count = self._share_with_the_ram_cache(sizes, count)
        backend.add_arguments("--ctx-checkpoints", str(count))
        return count

    def size_of(self, instance: Instance) -> CheckpointSize:
        """Return the size of a running model's checkpoints. This reads the model's file."""
        return self._size_for(instance.setup.model_path, instance.flags)

    def allowed(self, size: CheckpointSize) -> int:
        """Return how many checkpoints a slot may hold.

        The default budget yields to the user's flag, and to what the bare server needs.
        """
        if self._is_configured:
            return self._affordable(size)
        if self._user_has_a_count:
            return self._backend.flags.number(CHECKPOINTS, USUAL_CHECKPOINTS)
        # An agent fills one slot. With a quarter of the count, it would lose hits that bare has.
        return max(self._affordable(size._replace(slots=1)), self._bare)

    def for_one_prompt(self, instance: Instance, size: CheckpointSize) -> int:
        """Return how many checkpoints one prompt may get, even where a slot would keep more."""
        count = self._affordable(size)
        cache_bytes = instance.flags.number(ram_cache.FLAG, ram_cache.USUAL_MEBIBYTES) * _MIB
        if cache_bytes > 0 and not self._is_configured:
            count = min(count, cache_bytes // _SHARE_OF_RAM_CACHE // max(size.each, 1))
        return min(max(count, self._bare), instance.setup.checkpoints)

    def report(self, *, held: int, most: int) -> None:
        """Report the bytes that are `held`. A default budget yields to the `most` flags allow."""
        budget = self._total if self._is_configured else max(self._total, most)
        records.set_checkpoint_bytes(held=held, budget=budget)

    @property
    def _share(self) -> int:
        return self._total // self.loaded_models

    def _affordable(self, size: CheckpointSize) -> int:
        return self._share // max(size.each * size.slots, 1)

    def _share_with_the_ram_cache(self, sizes: list[CheckpointSize], count: int) -> int:
        """Return the slots' count of checkpoints, and give the RAM cache what is left.

        The slots get up to half of the budget, or what the bare server needs.
        """
        half = min(map(self._affordable, sizes)) // 2
        count = min(count, max(half, self._bare))
        left = self._share - count * max(size.each * size.slots for size in sizes)
        # Older builds keep one prompt there whatever its size, so its checkpoints have to fit.
        has_room = left >= count * max(size.each for size in sizes)
        mebibytes = left // _MIB if has_room else 0
        if mebibytes < ram_cache.USUAL_MEBIBYTES:
            self._backend.add_arguments("--cache-ram", str(mebibytes))
        return count

    def _size_for(self, path: str, flags: Flags) -> CheckpointSize:
        each = checkpoint_bytes(path, flags, self._backend.variables, self._backend.version)
        return CheckpointSize(each, slots_in(flags))
