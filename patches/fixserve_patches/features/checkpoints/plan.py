"""Chooses the positions in a prompt at which to stop and take a checkpoint."""

from bisect import bisect_right, insort
from collections.abc import Iterable, Sequence

# A checkpoint this close behind a position serves for it too.
NEAR = 16
INTERVAL = 1024


def system_stop(boundaries: Sequence[int], system_end: int | None) -> int:
    """Where every chat with this system prompt can start, or 0."""
    if system_end is None:  # without messages to go by, the first turn is the best guess
        return boundaries[0] if boundaries else 0
    return max((at for at in boundaries if 0 <= system_end - at <= NEAR), default=system_end)


def choose_stops(
    length: int,
    start: int,
    *,
    existing: Iterable[int] = (),
    boundaries: Sequence[int] = (),
    system_end: int | None = None,
    diverged_at: int = 0,
    limit: int | None = None,
) -> list[int]:
    """Positions from `start` up to the last token, which has to be run in any case.

    Where `limit` allows too few, the system prompt and the prompt's end keep theirs, and the
    others are spread evenly.
    """
    taken, chosen = sorted({0, *existing}), list[int]()

    def consider(position: int, apart: int) -> None:
        position = max(position, start) if start - position <= NEAR else 0
        if 0 < position < length and position - taken[bisect_right(taken, position) - 1] > apart:
            insort(taken, position)
            chosen.append(position)

    consider(system_stop(boundaries, system_end), NEAR)
    # The next turn goes on from the last boundary, and the same prompt again from its end.
    consider(max((at for at in boundaries if at < length), default=0), NEAR)
    consider(length - 1, NEAR)
    essential = len(chosen)
    consider(diverged_at, 2 * NEAR)
    for position in boundaries:
        consider(position, NEAR)
    for position in range(INTERVAL, length, INTERVAL):
        consider(position, INTERVAL // 2)

    others = sorted(chosen[essential:])
    room = len(others) if limit is None else max(0, min(len(others), limit - essential))
    spread = (others[(index + 1) * len(others) // (room + 1)] for index in range(room))
    return sorted({*chosen[:essential], *(others if room == len(others) else spread)})
