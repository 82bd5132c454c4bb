"""Chooses where to cut a prompt, from what llama-server is believed to hold."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

from fixserve_patches.llama_server.adapter.setup import USUAL_CHECKPOINTS
from fixserve_patches.llama_server.fixes.checkpoint_rescue.fully_cached import FullyCachedPrompts
from fixserve_patches.shared.checkpoints import tokens
from fixserve_patches.shared.checkpoints.plan import (
    INTERVAL,
    NEAR,
    choose_stops,
    spread,
    system_stop,
)

# The server keeps no checkpoint within 64 tokens of the one before, or of the start.
SPACING = 69
_REMEMBERED_PROMPTS = 32
_ROLE_TOKENS = 3


class _Known(NamedTuple):
    """A prompt that the server has read, and the checkpoints that it holds of it."""

    prompt: bytes
    checkpoints: list[int]
    # This counts all that the server has made, with those that it adds by itself.
    made: int = 0


class Plan(NamedTuple):
    """The server should go on from `start`. It holds `kept`, and is to stop at each of `stops`."""

    start: int
    kept: list[int]
    stops: list[int]
    goes_back: bool = False


class Planner:
    """A planner for one child. One prompt may leave `capacity` checkpoints in a slot.

    The slot holds `kept`, then drops the oldest. Later builds take a checkpoint at the start of a
    part too, and so have `twins`.
    """

    def __init__(
        self, capacity: int, kept: int, micro_batch: int, *, recurrent: bool, twins: bool
    ) -> None:
        self._kept = kept
        self._twins = twins
        self._recurrent = recurrent
        self.fully_cached = FullyCachedPrompts()
        self._capacity = capacity
        self._micro_batch = micro_batch
        self._known: deque[_Known] = deque(maxlen=_REMEMBERED_PROMPTS)

    def plan(
        self, prompt: bytes, boundaries: Sequence[int], system_end: int | None, restored: int = 0
    ) -> Plan:
        """Return where to cut a prompt. The server has just been given `restored` tokens of it."""
        length = tokens.length(prompt)
        matches = ((tokens.common_length(prompt, known.prompt), known) for known in self._known)
        shared, nearest = max(matches, key=lambda pair: pair[0], default=(0, _Known(b"", [])))
        kept = [at for at in nearest.checkpoints if at <= shared]
        if restored > max(kept, default=0):
            kept.append(restored)
        goes_on = shared > 0 and shared >= tokens.length(nearest.prompt) - NEAR
        start = shared if goes_on else max(kept, default=0)
        # After a prompt comes its reply, which the server holds too. A stop in it would undo it.
        earliest = min((at for at in boundaries if at > start), default=length) if goes_on else 0
        if not (goes_on or self._recurrent) and shared - start <= self._micro_batch:
            # A window's checkpoint holds a micro-batch of spare rows: the next may reach here.
            earliest = shared - NEAR
        worthwhile = _worth_a_checkpoint(prompt, boundaries)
        system = system_stop(boundaries, system_end)

        def choose(places: Sequence[int]) -> list[int]:
            stops = choose_stops(
                length,
                start,
                existing=[*kept, length - 1],
                boundaries=places,
                system_end=system_end if system >= SPACING else 0,
                diverged_at=0 if goes_on else shared,
            )
            spaced = [max(kept, default=0)]
            for stop in stops:
                # The real request leaves a checkpoint at its own end.
                on_a_turn = stop % INTERVAL or not boundaries or stop in boundaries
                if max(spaced[-1] + SPACING, earliest) <= stop < length - NEAR and on_a_turn:
                    spaced.append(stop)
            return spaced[1:]

        def fits(stops: Sequence[int]) -> bool:
            # A list of the usual length drops its twins first, so there they take no room.
            twins = self._twins and self._capacity < USUAL_CHECKPOINTS
            return self._made([start, *stops, length], twins=twins) < self._capacity

        for places in _ever_fewer(prompt, worthwhile, boundaries, system_end):
            stops = choose(places)
            if fits(stops):
                break
        else:
            stops = _thinned(stops, system, fits, self._capacity)
        return Plan(start, kept, stops, goes_back=start > 0 and not goes_on)

    def _made(self, ends: Sequence[int], *, twins: bool) -> int:
        """Return how many checkpoints the server makes for parts with these ends.

        A long part leaves a second checkpoint, a micro-batch before its end.
        """
        return sum(
            2 if end - begin > self._micro_batch or (twins and begin) else 1
            for begin, end in pairwise(ends)
        )

    def remember(self, prompt: bytes, checkpoints: Sequence[int]) -> None:
        """Note a prompt, and the `checkpoints` that the server held as it began on the rest."""
        length = tokens.length(prompt)
        last = [length] if length >= max(checkpoints, default=0) + SPACING else []
        for known in [known for known in self._known if prompt.startswith(known.prompt)]:
            self._known.remove(known)
        held = [*checkpoints, *last]
        made = self._made([0, *held], twins=self._twins)
        while held and 1 + self._made(held, twins=False) > self._kept:
            del held[0]
        self._known.appendleft(_Known(prompt, held, made))

    def held(self, slots: int) -> int:
        """Return about how many checkpoints the latest prompts have, one prompt for each slot."""
        return sum(min(known.made, self._kept) for known in islice(self._known, slots))


def _thinned(
    stops: list[int], system: int, fits: Callable[[Sequence[int]], bool], most: int
) -> list[int]:
    """Return as many of the stops as fit.

    The system prompt's stays in any case. Next comes the last, where most edits are.
    """
    first = [stop for stop in stops if abs(stop - system) <= NEAR]
    others = [stop for stop in stops if stop not in first]
    for count in reversed(range(min(len(others), most))):
        fewer = sorted([*first, *spread(others[:-1], count), others[-1]])
        if fits(fewer):
            return fewer
    return first


def _role(prompt: bytes, at: int) -> bytes:
    """Return the tokens with which a turn begins, which name its role."""
    return tokens.stretch(prompt, at, at + _ROLE_TOKENS)


def _worth_a_checkpoint(prompt: bytes, boundaries: Sequence[int]) -> list[int]:
    """Return the boundaries without those of the assistant's short turns.

    Edits begin at a user's or a tool's turn, so an assistant's must not take their place.
    """
    assistant = _role(prompt, boundaries[-1]) if boundaries else b""
    following = (*boundaries[1:], tokens.length(prompt) + SPACING)
    pairs = zip(boundaries, following, strict=False)
    return [at for at, after in pairs if _role(prompt, at) != assistant or after - at >= SPACING]


def _ever_fewer(
    prompt: bytes, places: list[int], boundaries: Sequence[int], system_end: int | None
) -> Iterator[list[int]]:
    """Yield all places, then all but the assistant's, then only the user's, who edits most."""
    yield places
    if len(boundaries) > 1:
        assistant = _role(prompt, boundaries[-1])
        places = [at for at in places if _role(prompt, at) != assistant]
        yield places
        user = _role(prompt, system_stop(boundaries, system_end))
        users = [at for at in places if _role(prompt, at) == user]
        if 2 * len(users) > len(places):  # an agent's turns are mostly those of its tools
            yield users
