"""/v1/models does not tell the context size, nor which model answers.

Lists the loaded model first, and gives each model's context size.
"""

import asyncio
from collections.abc import Awaitable, Callable

from fixserve import ModuleFix
from fixserve.protocol.paths import Body
from fixserve_patches.mlx_vlm.adapter import server, upstream
from fixserve_patches.mlx_vlm.adapter.context import context_to_list
from fixserve_patches.shared.model_list import completed

FIX = ModuleFix(__name__, serving=True)


@FIX.at(server.listing_models)
async def _complete_listing(own_reply: Callable[[], Awaitable[Body]]) -> Body:
    try:
        listing = await own_reply()
    except Exception:  # older releases raise without a Hugging Face cache
        listing = {}
    return await asyncio.to_thread(completed, listing, upstream.loaded_model(), context_to_list)
