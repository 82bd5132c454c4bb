"""/v1/responses drops custom tools, and its events lack fields that the SDKs need.

Hands the server plain functions, gives their calls back in the client's terms, and completes
events. A stored response is found only with the key that made it.
"""

from fixserve import ModuleFix
from fixserve_patches.mlx_vlm.adapter import upstream

FIX = ModuleFix(
    __name__,
    affects=upstream.STAGED,
    layers=(f"{__name__}.layer:ResponseOwners", f"{__name__}.layer:OwnResponses"),
)
