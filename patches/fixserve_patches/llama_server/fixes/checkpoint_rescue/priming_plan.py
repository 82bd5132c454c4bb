"""Chooses where to cut a prompt, from what llama-server is believed to hold."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from fixserve_patches.features.checkpoints import tokens
from fixserve_patches.features.checkpoints.plan import INTERVAL, NEAR, choose_stops, system_stop
from fixserve_patches.llama_server.fixes.checkpoint_rescue.fully_cached import FullyCachedPrompts

# The server keeps no checkpoint within 64 tokens of the one before, or of the start.
SPACING = 69
_REMEMBERED_PROMPTS = 32
_ROLE_TOKENS = 3


class _Known(NamedTuple):
    prompt: bytes
    checkpoints: list[int]


class Plan(NamedTuple):
    """The server should go on from `start`. It holds `kept`, and is to stop at each of `stops`."""

    start: int
    kept: list[int]
    stops: list[int]
    goes_back: bool = False


class Planner:
    """A planner for one child. A slot holds `capacity` checkpoints, then drops the oldest."""

    def __init__(self, capacity: int, micro_batch: int, recurrent: bool = True) -> None:
        self._recurrent = recurrent
        self.fully_cached = FullyCachedPrompts()
        self._capacity = capacity
        self._micro_batch = micro_batch
        self._known: deque[_Known] = deque(maxlen=_REMEMBERED_PROMPTS)

    def plan(
        self, prompt: bytes, boundaries: Sequence[int], system_end: int | None, restored: int = 0
    ) -> Plan:
        """The server has just been given the first `restored` tokens."""
        length = tokens.length(prompt)
        matches = ((tokens.common_length(prompt, known.prompt), known) for known in self._known)
        shared, nearest = max(matches, key=lambda pair: pair[0], default=(0, _Known(b"", [])))
        kept = [at for at in nearest.checkpoints if at <= shared]
        kept += [restored] * (restored > max(kept, default=0))
        goes_on = shared > 0 and shared >= tokens.length(nearest.prompt) - NEAR
        start = shared if goes_on else max(kept, default=0)
        # After a prompt comes its reply, which the server holds too. A stop in it would undo it.
        earliest = min((at for at in boundaries if at > start), default=length) if goes_on else 0
        if not (goes_on or self._recurrent) and shared - start <= self._micro_batch:
            # A window's checkpoint holds a micro-batch of spare rows: the next may reach here.
            earliest = shared - NEAR
        worthwhile = _worth_a_checkpoint(prompt, boundaries)

        def choose(places: Sequence[int], limit: int | None) -> list[int]:
            stops = choose_stops(
                length,
                start,
                existing=[*kept, length - 1],
                boundaries=places,
                system_end=system_end,
                diverged_at=0 if goes_on else shared,
                limit=limit,
            )
            spaced = [max(kept, default=0)]
            for stop in stops:
                # The real request leaves a checkpoint at its own end.
                on_a_turn = stop % INTERVAL or not boundaries or stop in boundaries
                if max(spaced[-1] + SPACING, earliest) <= stop < length - NEAR and on_a_turn:
                    spaced.append(stop)
            return spaced[1:]

        for places in _ever_fewer(prompt, worthwhile, boundaries, system_end):
            stops = choose(places, None)
            if self._checkpoints_from([start, *stops, length]) < self._capacity:
                break
        else:
            spare = min((length - start) // (self._micro_batch + SPACING), self._capacity // 2 - 1)
            stops = choose(worthwhile, self._capacity - spare - 2)
        return Plan(start, kept, stops, goes_back=start > 0 and not goes_on)

    def _checkpoints_from(self, ends: Sequence[int]) -> int:
        """A long stretch leaves a second one, a micro-batch before its end."""
        return sum(1 + (end - begin > self._micro_batch) for begin, end in pairwise(ends))

    def remember(self, prompt: bytes, checkpoints: Sequence[int]) -> None:
        """`checkpoints` are those that the server held when it began on the rest of `prompt`."""
        length = tokens.length(prompt)
        last = [length] if length >= max(checkpoints, default=0) + SPACING else []
        for known in [known for known in self._known if prompt.startswith(known.prompt)]:
            self._known.remove(known)
        self._known.appendleft(_Known(prompt, [*checkpoints, *last][-self._capacity :]))


def _role(prompt: bytes, at: int) -> bytes:
    return tokens.stretch(prompt, at, at + _ROLE_TOKENS)


def _worth_a_checkpoint(prompt: bytes, boundaries: Sequence[int]) -> list[int]:
    """Edits begin at a user's or a tool's turn, so an assistant's must not take their place."""
    assistant = _role(prompt, boundaries[-1]) if boundaries else b""
    following = (*boundaries[1:], tokens.length(prompt) + SPACING)
    pairs = zip(boundaries, following, strict=False)
    return [at for at, after in pairs if _role(prompt, at) != assistant or after - at >= SPACING]


def _ever_fewer(
    prompt: bytes, places: list[int], boundaries: Sequence[int], system_end: int | None
) -> Iterator[list[int]]:
    """All of them, then none of the assistant's, and then only the user's, who edits most."""
    yield places
    if len(boundaries) > 1:
        assistant = _role(prompt, boundaries[-1])
        yield (places := [at for at in places if _role(prompt, at) != assistant])
        user = _role(prompt, system_stop(boundaries, system_end))
        users = [at for at in places if _role(prompt, at) == user]
        if 2 * len(users) > len(places):  # an agent's turns are mostly those of its tools
            yield users
