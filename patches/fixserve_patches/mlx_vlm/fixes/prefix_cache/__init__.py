"""The server's prompt cache is off, so each turn of an agent reads the whole prompt again.

Turns it on, in memory only, unless APC_ENABLED is set.
"""

from fixserve import ModuleFix
from fixserve_patches.mlx_vlm.adapter import upstream

FIX = ModuleFix(__name__, affects=upstream.STAGED, layers=(f"{__name__}.layer:PrefixCache",))
