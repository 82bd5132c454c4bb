"""A request without a temperature gets 0.8 and a penalty of 1.1, whatever the model recommends.

Gives it the values in the GGUF, as llama-server does.
"""

from fixserve import Changes, ModuleFix, current_exchange
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.upstream import Llama
from fixserve_patches.shared.sampling_defaults import Values, choose_defaults, in_gguf

FIX = ModuleFix(__name__, serving=True)

_OF_THE_SERVER = {
    "temperature": 0.8,
    "top_p": 0.95,
    "top_k": 40,
    "min_p": 0.05,
    "repetition_penalty": 1.1,
}
_OWN_NAMES = {"repetition_penalty": "repeat_penalty"}


def _defaults_of(llama: Llama) -> Values:
    return choose_defaults(_OF_THE_SERVER, (), in_gguf(llama.metadata))


@FIX.after(upstream.loading)
def _show_defaults(result: None, llama: Llama, /) -> None:
    _defaults_of(llama)


@FIX.before(upstream.completing)
def _fill_in_defaults(llama: Llama, /) -> Changes:
    exchange = current_exchange()
    if exchange is None:
        return None
    defaults = {_OWN_NAMES.get(name, name): value for name, value in _defaults_of(llama).items()}
    body = exchange.request.body
    return {name: value for name, value in defaults.items() if body.get(name) is None}
