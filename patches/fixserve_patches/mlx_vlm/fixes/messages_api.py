"""/v1/messages is missing, or drops documents and puts a user's text before the tool's result.

The gateway serves it from chat completions where it is missing, and else hands the server blocks
that it reads.
"""

from fixserve import ModuleFix, current_exchange
from fixserve_patches.gateway.apis import COUNT_ONLY, CountedError
from fixserve_patches.gateway.catalog import MESSAGES_LAYER
from fixserve_patches.mlx.adapter.core import Array
from fixserve_patches.mlx_vlm.adapter import generation, upstream

FIX = ModuleFix(__name__, serving=True, layers=(MESSAGES_LAYER,))


@FIX.before(generation.generating, versions=upstream.ONE_STAGE)
def _count(input_ids: Array) -> None:
    if (exchange := current_exchange()) and exchange.request.body.get(COUNT_ONLY):
        raise CountedError(input_ids.size)
