"""Tells which stored states a server should give up last."""

from collections.abc import Iterable
from typing import Protocol, TypeVar

_RECENT = 4
_MUCH_LONGER = 4


class Stored(Protocol):
    """A stored state has its packed `tokens`, and `used` grows with the time of its last use."""

    tokens: bytes
    used: int


S = TypeVar("S", bound=Stored)


def newest_of(states: Iterable[S]) -> list[S]:
    """Returns the state that was used last, and a much longer one that was used just before it.

    An agent sends short requests on the side, as for a title. Those must not push its chat out.
    """
    recent = sorted(states, key=lambda state: state.used, reverse=True)[:_RECENT]
    if not recent:
        return []
    latest = recent[0]
    longer = (state for state in recent if len(state.tokens) > _MUCH_LONGER * len(latest.tokens))
    main_chat = next(longer, None)
    return [latest] if main_chat is None else [latest, main_chat]
