"""Chooses which stored states a server should give up last."""

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

# How many of the latest states may be the main chat.
RECENT = 4
_MUCH_LONGER = 4


class Stored(Protocol):
    """A stored state has its packed `tokens`, and `used` grows with the time of its last use."""

    tokens: bytes
    used: int


S = TypeVar("S", bound=Stored)


def newest_of(states: Iterable[S]) -> list[S]:
    """Return the state that was used last, and a much longer one that was used just before it.

    An agent sends short requests on the side, as for a title. Those must not push its chat out.
    """
    recent = sorted(states, key=lambda state: state.used, reverse=True)[:RECENT]
    main_chat = main_chat_among([len(state.tokens) for state in recent])
    if main_chat:
        return [recent[0], recent[main_chat]]
    return recent[:1]


def main_chat_among(lengths: Sequence[int]) -> int:
    """Return the index of the first length that is far above the latest, `lengths[0]`, or 0."""
    for index, length in enumerate(lengths):
        if length > _MUCH_LONGER * lengths[0]:
            return index
    return 0
