"""What the fixes tell each other about the state that a request starts from."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from fixserve.gateway.backend import Call

_NOTE = "held state"


@dataclass
class HeldState:
    """A slot was `restored` with these tokens, and the request can go on from `position`.

    `checkpoints` are those that the server is believed to hold. `at_system_prompt` is called with
    the slot that holds just that, while nothing else runs.
    """

    restored: bytes = b""
    position: int = 0
    checkpoints: Sequence[int] = ()
    at_system_prompt: Callable[[int], Awaitable[None]] | None = None


def held_state(call: Call, new: HeldState | None = None) -> HeldState:
    if new or _NOTE not in call.state.notes:
        call.state.notes[_NOTE] = new or HeldState()
    found: HeldState = call.state.notes[_NOTE]
    return found
