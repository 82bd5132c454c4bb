"""A request with no stream runs on after its client has left, and all others wait for it.

Stops it before its next batch of tokens. What has been read of its prompt stays for the retry.
"""

from fixserve import ModuleFix, current_exchange
from fixserve.errors import ClientLeftError
from fixserve_patches.llama_cpp.adapter import upstream

FIX = ModuleFix(__name__, serving=True)


@FIX.before(upstream.decoding)
def _decode() -> None:
    exchange = current_exchange()
    if exchange and exchange.has_left():
        FIX.record("repaired", "stopped a request whose client has left")
        raise ClientLeftError
