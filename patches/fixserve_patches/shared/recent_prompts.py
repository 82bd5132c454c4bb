"""Keeps a Python server's latest prompts, to report how long a prefix a new one shares."""

import threading
from collections import OrderedDict
from collections.abc import Iterable

from fixserve.journal.reporting import report, working_on
from fixserve_patches.shared.checkpoints.tokens import common_length, length, pack

_MAX_PROMPTS = 32


class _RecentPrompts:
    """Maps the packed tokens of each recent prompt to the number of its request, oldest first."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.numbers: OrderedDict[bytes, int] = OrderedDict()


_process = _RecentPrompts()


def report_prompt(tokens: Iterable[int]) -> None:
    """Report the current request's prompt length to the journal, and its longest shared prefix."""
    number = working_on.get()
    if not number:
        return
    prompt = pack(tokens)
    with _process.lock:
        numbers = _process.numbers
        others = [earlier for earlier, owner in numbers.items() if owner != number]
        is_first_attempt = len(others) == len(numbers)
        shared = max((common_length(prompt, earlier) for earlier in others), default=0)
        numbers[prompt] = number
        numbers.move_to_end(prompt)
        if len(numbers) > _MAX_PROMPTS:
            numbers.popitem(last=False)
    if is_first_attempt:
        report(prompt=length(prompt), shared=shared)


def nearest_to(prompt: bytes) -> bytes:
    """Return the recent prompt that shares the most with this one, and of equals the newest."""
    with _process.lock:
        newest_first = list(reversed(_process.numbers))
    return max(newest_first, key=lambda earlier: common_length(prompt, earlier), default=b"")


def number_of(prompt: bytes) -> int:
    """Return the number of a recent prompt's request, or 0, for a thread that has only tokens."""
    return _process.numbers.get(prompt, 0)
