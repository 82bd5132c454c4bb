"""Chooses the positions in a prompt at which to stop and take a checkpoint."""

from bisect import bisect_right, insort
from collections.abc import Iterable, Sequence

# A checkpoint this close behind a position serves for it too.
NEAR = 16
# A long stretch with no end of a message gets a checkpoint after so many tokens.
INTERVAL = 1024
# Each stop ends a pass of the model, and a GPU is not kept busy by fewer tokens than this.
PIECE = 256
# A live turn adds a reply, and a tool's result, the user's message, or both.
_MESSAGES_OF_A_TURN = 3


def system_stop(boundaries: Sequence[int], system_end: int | None) -> int:
    """Return the position where every chat with this system prompt can start, or 0."""
    if system_end is None:  # without messages to go by, the first turn is the best guess
        return boundaries[0] if boundaries else 0
    return max((at for at in boundaries if 0 <= system_end - at <= NEAR), default=system_end)


def arrives_cold(boundaries: Sequence[int], known: int) -> bool:
    """Return whether more messages follow the first `known` tokens than a live turn adds."""
    return sum(at > known + NEAR for at in boundaries) > _MESSAGES_OF_A_TURN


def choose_stops(
    length: int,
    start: int,
    *,
    existing: Iterable[int] = (),
    boundaries: Sequence[int] = (),
    system_end: int | None = None,
    diverged_at: int = 0,
    next_turn_at: int | None = None,
    limit: int | None = None,
) -> list[int]:
    """Return positions from `start` up to the last token, which has to be run in any case.

    Each message of a live turn gets a stop. In history, a message gets one only if the stop before
    it is `PIECE` tokens back. The next turn goes on from `next_turn_at`, or else from the last
    boundary. Where `limit` allows too few, the system prompt and the prompt's end keep theirs, and
    the others are spread evenly.
    """
    taken = sorted({0, *existing})
    chosen: list[int] = []
    known = max(start, diverged_at)
    is_cold = arrives_cold(boundaries, known)

    def consider(position: int, behind: int, ahead: int = 0) -> None:
        """Stop there, if no other stop is within so many tokens behind it and ahead of it."""
        if position < start - NEAR:
            return
        position = max(position, start)
        if not 0 < position < length:
            return
        index = bisect_right(taken, position)
        following = taken[index] if index < len(taken) else length
        if position - taken[index - 1] > behind and following - position > ahead:
            insort(taken, position)
            chosen.append(position)

    consider(system_stop(boundaries, system_end), NEAR)
    last_boundary = max((at for at in boundaries if at < length), default=0)
    consider(next_turn_at or last_boundary, NEAR)
    consider(length - 1, NEAR)  # for the same prompt again
    essential = list(chosen)
    chosen.clear()

    if is_cold:
        live = []
        history = {*boundaries, diverged_at}
    else:
        live = [at for at in boundaries if at >= known - NEAR]
        history = set(boundaries).difference(live)
    for position in sorted(history):
        consider(position, PIECE - 1)
    for position in live:
        consider(position, NEAR)
    if not is_cold:
        consider(diverged_at, 2 * NEAR)
    for position in range(INTERVAL, length, INTERVAL):
        consider(position, INTERVAL // 2, ahead=PIECE - 1 if is_cold else 0)

    others = sorted(chosen)
    if limit is not None:
        others = spread(others, limit - len(essential))
    return sorted({*essential, *others})


def spread(stops: Sequence[int], count: int) -> list[int]:
    """Return at most `count` of these stops, evenly apart."""
    if count >= len(stops):
        return list(stops)
    return [stops[(index + 1) * len(stops) // (count + 1)] for index in range(count)]
