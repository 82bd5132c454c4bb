"""A token id outside the vocabulary ends the process, or is read as another.

Refuses it in a prompt, in logit_bias and in detokenize, before anything changes.
"""

from collections.abc import Iterable, Sequence

from fixserve import ModuleFix, RequestError
from fixserve_patches.llama_cpp.adapter import upstream

FIX = ModuleFix(__name__)


def _check(param: str, ids: Sequence[int], vocabulary_size: int) -> None:
    if len(ids) and (min(ids) < 0 or max(ids) >= vocabulary_size):
        FIX.record("refused", f"a token id outside the vocabulary, in {param}")
        raise RequestError(param, f"{param} must hold token ids from 0 to {vocabulary_size - 1}.")


@FIX.before(upstream.detokenizing)
def _detokenize(model: upstream.Model, /, tokens: Sequence[int]) -> None:
    _check("tokens", tokens, model.n_vocab())


@FIX.before(upstream.evaluating)
def _eval(llama: upstream.Llama, /, tokens: Sequence[int]) -> None:
    # ctypes would cut an id of 2^32 or more down to a valid one.
    _check("prompt", tokens, llama.n_vocab())


@FIX.before(upstream.completing)
def _complete(llama: upstream.Llama, /, logit_bias: Iterable[int] | None = None) -> None:
    # An error inside the sampler's callback is swallowed, and all the biases with it.
    if logit_bias:
        _check("logit_bias", [int(token) for token in logit_bias], llama.n_vocab())
