"""The server's prompt cache is off, so each turn of an agent reads the whole prompt again.

Turns it on, unless APC_ENABLED is set. What it stores reaches the disk through disk-cache.
"""

from fixserve import ModuleFix
from fixserve_patches.mlx_vlm.adapter import upstream

FIX = ModuleFix(__name__, affects=upstream.STAGED, layers=(f"{__name__}.layer:PrefixCache",))
