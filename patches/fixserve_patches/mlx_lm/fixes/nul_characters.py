"""A NUL in the model's text, or in a tool call, arrives as "Ā".

Decodes that byte like the other 255.
"""

from fixserve import ModuleFix, Proceed
from fixserve_patches.mlx_lm.adapter import generation

FIX = ModuleFix(__name__)

# This is how a byte-level vocabulary spells the byte 0. A real "Ā" is spelt with two other letters.
_SPELT_NUL = "\u0100"


@FIX.around(generation.decoding_bytes)
def _decode_bytes(proceed: Proceed[str], /, seq: str) -> str:
    """Decode the text between the NULs, since upstream takes the value 0 for "not a byte"."""
    return "\0".join(proceed(seq=part) for part in seq.split(_SPELT_NUL))
