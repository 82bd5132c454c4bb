"""Keeps a Python server's latest prompts, to report how long a prefix a new one shares."""

import threading
from collections import OrderedDict
from collections.abc import Iterable

from fixserve.journal.facts import SLACK_TOKENS, Loss
from fixserve.journal.reporting import report, working_on
from fixserve.records import count_prompt_tokens
from fixserve_patches.shared.checkpoints.tokens import common_length, length

_MAX_PROMPTS = 32


class _RecentPrompts:
    """Maps the packed tokens of each recent prompt to the number of its request, oldest first."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.numbers: OrderedDict[bytes, int] = OrderedDict()
        # The prefix that was last read ahead, and how many of its tokens that has computed.
        self.read_ahead = (b"", 0)


_process = _RecentPrompts()


def report_prompt(prompt: bytes) -> int:
    """Report the current request's prompt to the journal, and return its longest shared prefix."""
    number = working_on.get()
    if not number:
        return 0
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
    prefix, count = _process.read_ahead
    if count and prompt.startswith(prefix):
        _process.read_ahead = (b"", 0)
        report(source="reading ahead", saved=count)
    return shared


def note_read_ahead(prefix: bytes, count: int) -> None:
    """Count tokens that were read ahead, and credit them to the next prompt with that prefix."""
    count_prompt_tokens(reused=0, computed=count)
    _process.read_ahead = (prefix, count)


def loss_among(held: Iterable[bytes], prompt: bytes, shared: int) -> Loss:
    """Say why a prefix that was computed before is not reused, given all that the caches hold."""
    is_held = any(common_length(tokens, prompt) >= shared - SLACK_TOKENS for tokens in held)
    return "checkpoint" if is_held else "evicted"


def shared_with_others(prompt: bytes) -> int:
    """Return the longest prefix that a recent prompt has in common with any other."""
    with _process.lock:
        others = [other for other in _process.numbers if other != prompt]
    return max((common_length(prompt, other) for other in others), default=0)


def nearest_to(prompt: bytes) -> bytes:
    """Return the recent prompt that shares the most with this one, and of equals the newest."""
    with _process.lock:
        newest_first = list(reversed(_process.numbers))
    return max(newest_first, key=lambda earlier: common_length(prompt, earlier), default=b"")


def number_of(prompt: bytes) -> int:
    """Return the number of a recent prompt's request, or 0, for a thread that has only tokens."""
    return _process.numbers.get(prompt, 0)
