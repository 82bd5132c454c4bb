"""Signs a block of thinking. Clients send back only those that have a signature.

Thinking that is not displayed lies in its signature, so that the next turn still has it.
"""

import base64
import binascii

PLAIN = "unsigned"
_HOLDS_THINKING = "fixserve:"


def holding(thinking: str) -> str:
    """Return the signature of a block whose text is left out."""
    return _HOLDS_THINKING + base64.b64encode(thinking.encode(errors="replace")).decode()


def thinking_in(signature: object) -> str:
    """Return the text that a signature holds. Any other server's holds none that can be read."""
    if not (isinstance(signature, str) and signature.startswith(_HOLDS_THINKING)):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_HOLDS_THINKING)).decode()
    except (binascii.Error, ValueError):
        return ""
