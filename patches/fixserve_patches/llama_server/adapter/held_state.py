"""Holds what the fixes tell each other about the KV cache that an attempt starts from."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from fixserve.gateway.request import GatewayRequest


@dataclass
class HeldState:
    """A slot was `restored` with these tokens, and the request can go on from `position`.

    `checkpoints` are those that the server is believed to hold. `at_system_prompt` is called with
    the slot that holds just that, while nothing else runs. A request of the gateway's own
    `continues` the conversation of a client's. `leave_copies` takes a prefix, the number of copies
    that other requests want of it, and the seconds of its reading. It returns how many it made.
    """

    restored: bytes = b""
    position: int = 0
    checkpoints: Sequence[int] = ()
    at_system_prompt: Callable[[int], Awaitable[None]] | None = None
    continues: GatewayRequest | None = None
    leave_copies: Callable[[list[int], int, float], Awaitable[int]] | None = None

    def forget(self) -> None:
        """Start a new attempt, which finds nothing of an earlier one."""
        self.restored = b""
        self.position = 0
        self.checkpoints = ()
        self.at_system_prompt = None
        self.leave_copies = None


def held_state(request: GatewayRequest) -> HeldState:
    """Return what is known of the state that a request starts from."""
    return request.state.of_steps.get(HeldState)
