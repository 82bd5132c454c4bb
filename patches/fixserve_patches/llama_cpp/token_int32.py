"""Token ids outside the vocabulary never reach native code."""

from collections.abc import Iterable, Iterator
from typing import Any

from fixserve import Fix, RequestError, Wrap, record
from fixserve_patches.llama_cpp.upstream import INTERNALS, LLAMA, Wrapped

ID = "llama-cpp.token-int32"


def _check(param: str, ids: Iterable[int], vocabulary_size: int) -> None:
    ids = list(ids)
    if ids and (min(ids) < 0 or max(ids) >= vocabulary_size):
        record(ID, "refused", f"a token id outside the vocabulary, in {param}")
        raise RequestError(param, f"{param} must hold token ids from 0 to {vocabulary_size - 1}.")


def _detokenize(wrapped: Wrapped, model: Any, /, tokens: Any, *args: Any, **kwargs: Any) -> Any:
    _check("tokens", tokens, model.n_vocab())
    return wrapped(tokens, *args, **kwargs)


def _eval(wrapped: Wrapped, llama: Any, /, tokens: Any) -> None:
    # ctypes would cut an id of 2^32 or more down to a valid one.
    _check("prompt", tokens, llama._n_vocab)
    wrapped(tokens)


def _complete(wrapped: Wrapped, llama: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    # An error inside the sampler's callback is swallowed, and all the biases with it.
    _check("logit_bias", map(int, kwargs.get("logit_bias") or ()), llama._n_vocab)
    yield from wrapped(*args, **kwargs)


FIX = Fix(
    id=ID,
    symptom="A token id outside the vocabulary ends the process, or is read as another.",
    remedy="Refuses it in a prompt, in logit_bias and in detokenize, before anything changes.",
    wraps=(
        Wrap(f"{INTERNALS}:LlamaModel.detokenize", _detokenize, parameters=("tokens",)),
        Wrap(f"{LLAMA}.eval", _eval, parameters=("tokens",)),
        Wrap(f"{LLAMA}._create_completion", _complete, parameters=("logit_bias",)),
    ),
)
