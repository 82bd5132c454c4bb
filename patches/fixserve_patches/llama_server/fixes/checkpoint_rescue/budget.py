"""Keeps llama-server's checkpoints within `checkpoint_bytes`, by the flags that it starts with.

The server counts checkpoints for each slot, and drops the oldest. So the budget becomes a count.
"""

from typing import NamedTuple

from fixserve import records
from fixserve_patches.llama_server.adapter.checkpoint_size import checkpoint_bytes, slots_in
from fixserve_patches.llama_server.adapter.flags import Flags
from fixserve_patches.llama_server.adapter.instance import Instance
from fixserve_patches.llama_server.adapter.model_paths import is_router, models_of
from fixserve_patches.llama_server.adapter.setup import CHECKPOINTS, USUAL_CHECKPOINTS
from fixserve_patches.llama_server.adapter.version import is_numbered
from fixserve_patches.llama_server.backend import LlamaServer
from fixserve_patches.shared.checkpoints.store import default_budget

_RAM_CACHE = "-cram --cache-ram CACHE_RAM"
_USUAL_RAM_CACHE_MIB = 8192
_USUAL_LOADED_MODELS = 4
_MIB = 2**20
# What one prompt leaves on the bare server: two near its end, and on later builds one each at the
# first and the last message of the user.
_BARE_ON_NUMBERED_BUILDS, _BARE_ON_LATER_BUILDS = 2, 4
# A prompt's checkpoints go into the RAM cache with it, and must leave room for other prompts.
_SHARE_OF_RAM_CACHE = 4
# Later builds thin a full list out to one in 8192 tokens, which spares the system prompt's. A long
# list is better off keeping its recent turns.
_LONG_LIST = 16
_KEEP_RECENT_TURNS = {"LLAMA_ARG_CHECKPOINT_MIN_SPACING_NT": "64"}


class Demand(NamedTuple):
    """A model has checkpoints of that `size` in each of its `slots`."""

    size: int
    slots: int


class Budget:
    """The models that a router has loaded at a time get equal shares."""

    def __init__(self, backend: LlamaServer, configured: int | None) -> None:
        self._backend = backend
        self._is_configured = configured is not None
        self._total = default_budget() if configured is None else configured
        self.loaded_models = 1
        is_older = is_numbered(backend.version)
        self._bare = _BARE_ON_NUMBERED_BUILDS if is_older else _BARE_ON_LATER_BUILDS
        self._user_has_a_count = backend.flags.value(CHECKPOINTS) is not None
        self._user_has_a_ram_cache = backend.flags.value(_RAM_CACHE) is not None

    def bound_at_start(self) -> None:
        """For the models whose files can be found."""
        flags = self._backend.flags
        demands = [
            max(self._demand(str(file), model.flags) for file in model.files)
            for model in models_of(flags, self._backend.variables)
            if model.files
        ]
        needy = [demand for demand in demands if demand.size]
        if needy and is_router(flags):
            loaded = flags.number("--models-max MODELS_MAX", _USUAL_LOADED_MODELS)
            self.loaded_models = min(loaded if loaded > 0 else len(needy), len(needy))
        count = flags.number(CHECKPOINTS, USUAL_CHECKPOINTS)
        if needy:
            count = self.bound(needy, is_only_kind=len(needy) == len(demands))
        if count >= _LONG_LIST:
            self._backend.add_defaults(_KEEP_RECENT_TURNS)

    def bound(self, demands: list[Demand], *, is_only_kind: bool = True) -> int:
        """Sets the flags for the next start, and returns the count. A router has one for all.

        The RAM cache is left alone unless these are the `only_kind` of model that it may serve.
        """
        backend = self._backend
        own = backend.flags.number(CHECKPOINTS, USUAL_CHECKPOINTS)
        if not self._is_configured:
            # No model may lose checkpoints over a larger one that nobody loads.
            count = min(own, max(map(self.allowed, demands)))
            if count < own and is_router(backend.flags):
                # Unlike a flag, a variable gives way to a model's preset.
                backend.add_defaults({"LLAMA_ARG_CTX_CHECKPOINTS": str(count)})
            elif count < own:
                backend.add_arguments("--ctx-checkpoints", str(count))
            return count
        count = min(own, *map(self.allowed, demands))
        if is_only_kind and not self._user_has_a_ram_cache:
            count = self._share_with_the_ram_cache(demands, count)
        backend.add_arguments("--ctx-checkpoints", str(count))
        return count

    def demand_of(self, instance: Instance) -> Demand:
        return self._demand(instance.setup.model_path, instance.flags)

    def allowed(self, demand: Demand) -> int:
        """How many a slot may hold. The default yields to the user's flag, and to bare's need."""
        if self._is_configured:
            return self._affordable(demand)
        if self._user_has_a_count:
            return self._backend.flags.number(CHECKPOINTS, USUAL_CHECKPOINTS)
        # An agent fills one slot. With a quarter of the count, it would lose hits that bare has.
        return max(self._affordable(demand._replace(slots=1)), self._bare)

    def for_one_prompt(self, instance: Instance, demand: Demand) -> int:
        """How many the gateway may have the server make, even where it would keep more."""
        count = self._affordable(demand)
        ram_cache = instance.flags.number(_RAM_CACHE, _USUAL_RAM_CACHE_MIB) * _MIB
        if ram_cache > 0 and not self._is_configured:
            count = min(count, ram_cache // _SHARE_OF_RAM_CACHE // max(demand.size, 1))
        return min(max(count, self._bare), instance.setup.checkpoints)

    def report(self, *, held: int, most: int) -> None:
        """`most` is what the running models' flags allow, which a default budget gives way to."""
        budget = self._total if self._is_configured else max(self._total, most)
        records.set_checkpoint_bytes(held=held, budget=budget)

    @property
    def _share(self) -> int:
        return self._total // self.loaded_models

    def _affordable(self, demand: Demand) -> int:
        return self._share // max(demand.size * demand.slots, 1)

    def _share_with_the_ram_cache(self, demands: list[Demand], count: int) -> int:
        """The slots get up to half, or what bare needs. Returns their count."""
        half = min(map(self._affordable, demands)) // 2
        count = min(count, max(half, self._bare))
        left = self._share - count * max(demand.size * demand.slots for demand in demands)
        # Older builds keep one prompt there whatever its size, so its checkpoints have to fit.
        has_room = left >= count * max(demand.size for demand in demands)
        mebibytes = left // _MIB if has_room else 0
        if mebibytes < _USUAL_RAM_CACHE_MIB:
            self._backend.add_arguments("--cache-ram", str(mebibytes))
        return count

    def _demand(self, path: str, flags: Flags) -> Demand:
        size = checkpoint_bytes(path, flags, self._backend.variables, self._backend.version)
        return Demand(size, slots_in(flags))
