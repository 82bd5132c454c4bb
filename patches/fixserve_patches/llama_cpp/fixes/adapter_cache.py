"""With a disk cache, a model answers from the state of another adapter or model.

Marks each cached state with its model and adapter, and passes over the others.
"""

import os
from typing import Any

import wrapt

from fixserve import Changes, ModuleFix
from fixserve_patches.llama_cpp.adapter.upstream import LLAMA, Llama

FIX = ModuleFix(__name__)


def _file(path: str | None) -> object:
    if not path or not os.path.exists(path):
        return path
    found = os.stat(path)
    return os.path.realpath(path), found.st_size, found.st_mtime_ns


class _OwnStates(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Upstream's caches go by tokens alone, and all on disk share one folder."""

    def __init__(self, cache: Any, origin: object) -> None:
        super().__init__(cache)
        self._self_origin = origin

    def __getitem__(self, tokens: object) -> Any:
        state = self.__wrapped__[tokens]
        if getattr(state, "fixserve_origin", self._self_origin) != self._self_origin:
            FIX.record("repaired", "passed over a state of another model or adapter")
            raise KeyError("The state is another model's.")
        return state

    def __setitem__(self, tokens: object, state: Any) -> None:
        state.fixserve_origin = self._self_origin
        self.__wrapped__[tokens] = state


@FIX.wrap(LLAMA, "set_cache")
def _set_cache(llama: Llama, /, cache: object) -> Changes:
    origin = (_file(llama.model_path), _file(llama.lora_path), llama.lora_scale)
    bare = cache.__wrapped__ if isinstance(cache, _OwnStates) else cache
    return {"cache": bare if bare is None else _OwnStates(bare, origin)}
