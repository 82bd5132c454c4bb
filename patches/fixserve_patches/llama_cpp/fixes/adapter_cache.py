"""A model answers from a state that another adapter or model, or an image, has gone into.

With `--cache`, uses only the states that are marked with this model, its settings and its adapters,
and saves none that holds an image. Reads a prompt again after a program has changed the adapters.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import wrapt

from fixserve import ModuleFix, Proceed, attached
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.contents import CONTENTS, Contents
from fixserve_patches.llama_cpp.adapter.memory import start_over
from fixserve_patches.llama_cpp.adapter.upstream import Llama
from fixserve_patches.llama_cpp.adapter.weights import Weights
from fixserve_patches.shared.disk.identity import digest, fingerprint, model_files

FIX = ModuleFix(
    __name__,
    requires=("llama-cpp.graceful-decode",),
    seams=(*CONTENTS, upstream.keeps_all_logits),
)


def _identity_of(llama: Llama) -> str:
    """Name the model's files, the engine, and each setting that shapes a state."""
    settings = upstream.context_settings(llama)
    files = fingerprint(model_files(llama.model_path))
    keeps_scores = upstream.keeps_all_logits(llama)
    return digest(upstream.engine(), files, settings, llama.kv_overrides, keeps_scores)


class _OwnStates(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Upstream's caches go by tokens alone, and all on disk share one folder."""

    def __init__(self, cache: Any, model: str, weights: Weights) -> None:
        super().__init__(cache)
        self._self_model = model
        self._self_weights = weights

    def __getitem__(self, tokens: object) -> Any:
        state = self.__wrapped__[tokens]
        is_of_this_model = getattr(state, "fixserve_model", None) == self._self_model
        if not (is_of_this_model and self._fits(state)):
            FIX.record("repaired", "passed over a state of another model or adapter")
            raise KeyError("The state is not known to be this model's.")
        return state

    def __setitem__(self, tokens: object, state: Any) -> None:
        if self._fits(state):
            self.__wrapped__[tokens] = state

    def _fits(self, state: object) -> bool:
        """Return whether its tokens alone, under today's adapters, would give that state."""
        contents = getattr(state, "fixserve_contents", None)
        return contents == {"weights": self._self_weights.key, "spans": []}


def _model_of(llama: Llama) -> str:
    return attached(llama, "identity", lambda: _identity_of(llama))


@FIX.after(upstream.loading)
def _name_the_model(result: None, llama: Llama, /) -> None:
    """The files may be replaced while the model stays loaded."""
    _model_of(llama)


@FIX.after(upstream.saving_state)
def _mark(result: Any, llama: Llama, /) -> None:
    result.fixserve_model = _model_of(llama)


@FIX.around(upstream.completing)
def _complete(proceed: Proceed[Any], llama: Llama, /) -> Iterator[object]:
    """A program may assign its cache without `set_cache`, and share it between models."""
    if llama.cache is not None:
        bare = llama.cache.__wrapped__ if isinstance(llama.cache, _OwnStates) else llama.cache
        llama.cache = _OwnStates(bare, _model_of(llama), Weights.of(llama))
    yield from proceed()


@FIX.around(upstream.generating)
def _generate(
    proceed: Proceed[Any], llama: Llama, /, tokens: Sequence[int], reset: bool = True
) -> Iterator[object]:
    contents = Contents.of(llama)
    if reset and contents.has("other weights", llama.n_tokens):
        shared = llama.longest_token_prefix(upstream.held_tokens(llama), tokens)
        if not contents.has("media", shared):  # only the program can read an image again
            FIX.record("repaired", "read a prompt again, as the adapters have changed")
            start_over(llama)
    yield from proceed()
