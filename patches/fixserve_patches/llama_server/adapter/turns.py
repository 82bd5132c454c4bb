"""Tells, without asking the server, whether a request goes on with an earlier one."""

from fixserve.gateway.request import GatewayRequest
from fixserve.protocol.paths import Body

# The server loads no entry of its RAM cache of which a prompt would keep less than this share.
LEAST_KEPT = 0.25


def is_next_turn(earlier: Body, request: GatewayRequest) -> bool:
    """Return whether a request continues the one that had this body."""
    if request.bulk or earlier.get("tools") != request.body.get("tools"):
        return False
    name = "messages" if "messages" in earlier else "prompt"
    before = earlier.get(name)
    after = request.body.get(name)
    if not (isinstance(before, (str, list)) and isinstance(after, (str, list))):
        return False
    # A client may change the last message, to move its cache marks.
    count = len(before) - 1 if len(before) > 2 else len(before)
    return len(after) >= len(before) and after[:count] == before[:count]
