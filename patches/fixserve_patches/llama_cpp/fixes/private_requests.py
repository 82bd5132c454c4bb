"""With `--cache_type disk`, a request with `store: false` is written to the server's own files.

Keeps the state of a private request in memory only.
"""

from typing import Any

from fixserve import ModuleFix, Namespace, Proceed, current_exchange

FIX = ModuleFix(__name__, serving=True)

_DISK_CACHE = Namespace("llama_cpp.llama_cache:LlamaDiskCache")


@FIX.around(_DISK_CACHE.function("__setitem__"))
def _store(proceed: Proceed[None], /, key: object, value: Any) -> None:
    exchange = current_exchange()
    if exchange is None or not exchange.may_be_saved:
        FIX.record("repaired", "kept a private request's state off the disk")
        return
    # A state copies the whole buffer of token ids, whose unused end still holds earlier requests.
    value.input_ids[value.n_tokens :] = 0
    proceed()
