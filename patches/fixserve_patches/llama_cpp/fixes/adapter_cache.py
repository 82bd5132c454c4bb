"""A model answers from a state that another adapter or model, or an image, has gone into.

With `--cache`, uses only the states that are marked with this model, its settings and its adapters,
and saves none that holds an image. Reads a prompt again after a program has changed the adapters.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import wrapt

from fixserve import ModuleFix, Proceed
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.contents import only_tokens
from fixserve_patches.llama_cpp.adapter.context_state import (
    CONTEXT_STATE,
    contents_of,
    start_over,
    weights_of,
)
from fixserve_patches.llama_cpp.adapter.saved_states import (
    mark_model,
    marked_contents,
    marked_model,
)
from fixserve_patches.llama_cpp.adapter.upstream import Llama
from fixserve_patches.llama_cpp.adapter.weights import Weights
from fixserve_patches.llama_cpp.state import loaded_model_of
from fixserve_patches.shared.disk.identity import digest, fingerprint, model_files

FIX = ModuleFix(
    __name__,
    requires=("llama-cpp.graceful-decode",),
    seams=(*CONTEXT_STATE, upstream.keeps_all_logits),
)


def _identity_of(llama: Llama) -> str:
    """Return a name for the model's files, the engine, and each setting that shapes a state."""
    model = loaded_model_of(llama)
    if model.identity is None:
        model.identity = digest(
            upstream.engine(),
            fingerprint(model_files(llama.model_path)),
            upstream.context_settings(llama),
            llama.kv_overrides,
            upstream.keeps_all_logits(llama),
        )
    return model.identity


class _OwnStates(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Stands for upstream's cache, and lets only the states of one model in and out.

    Upstream's caches go by tokens alone, and all on disk share one folder.
    """

    def __init__(self, cache: Any, model: str, weights: Weights) -> None:
        super().__init__(cache)
        self._self_model = model
        self._self_weights = weights

    def __getitem__(self, tokens: object) -> Any:
        state = self.__wrapped__[tokens]
        is_of_this_model = marked_model(state) == self._self_model
        if not (is_of_this_model and self._fits(state)):
            FIX.record("repaired", "passed over a state of another model or adapter")
            raise KeyError("The state is not known to be this model's.")
        return state

    def __setitem__(self, tokens: object, state: Any) -> None:
        if self._fits(state):
            self.__wrapped__[tokens] = state

    def _fits(self, state: object) -> bool:
        """Return whether its tokens alone, under today's adapters, would give that state."""
        return marked_contents(state) == only_tokens(self._self_weights)


@FIX.after(upstream.loading)
def _name_the_model(result: None, llama: Llama, /) -> None:
    """Name the model at once, as its files may be replaced while it stays loaded."""
    _identity_of(llama)


@FIX.after(upstream.saving_state)
def _mark(result: Any, llama: Llama, /) -> None:
    mark_model(result, _identity_of(llama))


@FIX.around(upstream.completing)
def _complete(proceed: Proceed[Any], llama: Llama, /) -> Iterator[object]:
    """Wrap the cache anew, as a program may assign one without `set_cache`, or share it."""
    if llama.cache is not None:
        bare = llama.cache.__wrapped__ if isinstance(llama.cache, _OwnStates) else llama.cache
        llama.cache = _OwnStates(bare, _identity_of(llama), weights_of(llama))
    yield from proceed()


@FIX.around(upstream.generating)
def _generate(
    proceed: Proceed[Any], llama: Llama, /, tokens: Sequence[int], reset: bool = True
) -> Iterator[object]:
    contents = contents_of(llama)
    if reset and contents.has("other weights", llama.n_tokens):
        shared = llama.longest_token_prefix(upstream.held_tokens(llama), tokens)
        if not contents.has("media", shared):  # only the program can read an image again
            FIX.record("repaired", "read a prompt again, as the adapters have changed")
            start_over(llama)
    yield from proceed()
