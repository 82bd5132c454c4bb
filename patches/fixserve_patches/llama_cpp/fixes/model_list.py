"""/v1/models waits for the reply that is being written, and does not tell the context size.

Answers at once, with each model's context size.
"""

from fixserve import ModuleFix
from fixserve.protocol.paths import Body
from fixserve_patches.llama_cpp.adapter import http
from fixserve_patches.shared.model_list import completed

FIX = ModuleFix(__name__, serving=True, seams=http.MODELS)


@FIX.at(http.listing_models)
async def _list(own_reply: object) -> Body:
    sizes = http.context_sizes()
    entries = [{"id": alias, "owned_by": "me", "permissions": []} for alias in sizes]
    default_model = next(iter(sizes))
    return completed({"data": entries}, default_model, sizes.get)
