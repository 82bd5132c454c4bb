"""Token ids outside the vocabulary never reach native code."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fixserve import Fix, RequestError, record
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.llama_cpp.adapter.upstream import (
    Llama,
    Model,
    completing,
    detokenizing,
    evaluating,
)

ID = "llama-cpp.token-int32"


def _check(param: str, ids: Iterable[int], vocabulary_size: int) -> None:
    ids = list(ids)
    if ids and (min(ids) < 0 or max(ids) >= vocabulary_size):
        record(ID, "refused", f"a token id outside the vocabulary, in {param}")
        raise RequestError(param, f"{param} must hold token ids from 0 to {vocabulary_size - 1}.")


def _detokenize(
    wrapped: Wrapped[object],
    model: Model,
    /,
    tokens: Sequence[int],
    *args: object,
    **kwargs: object,
) -> object:
    _check("tokens", tokens, model.n_vocab())
    return wrapped(tokens, *args, **kwargs)


def _eval(wrapped: Wrapped[object], llama: Llama, /, tokens: Sequence[int]) -> None:
    # ctypes would cut an id of 2^32 or more down to a valid one.
    _check("prompt", tokens, llama.n_vocab())
    wrapped(tokens)


def _complete(
    wrapped: Wrapped[Any], llama: Llama, /, *args: object, **kwargs: Any
) -> Iterator[object]:
    # An error inside the sampler's callback is swallowed, and all the biases with it.
    _check("logit_bias", map(int, kwargs.get("logit_bias") or ()), llama.n_vocab())
    yield from wrapped(*args, **kwargs)


FIX = Fix(
    id=ID,
    symptom="A token id outside the vocabulary ends the process, or is read as another.",
    remedy="Refuses it in a prompt, in logit_bias and in detokenize, before anything changes.",
    wraps=(detokenizing(_detokenize), evaluating(_eval), completing(_complete)),
)
