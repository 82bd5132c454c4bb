"""The tokens of a Python server's latest prompts, to tell where a new one leaves them."""

import threading
from collections import OrderedDict
from collections.abc import Iterable

from fixserve.journal.reporting import report, working_on
from fixserve_patches.shared.checkpoints.tokens import common_length, length, pack

_MOST = 32
_lock = threading.Lock()
_numbers: OrderedDict[bytes, int] = OrderedDict()


def report_prompt(tokens: Iterable[int]) -> None:
    if not (number := working_on.get()):
        return
    prompt = pack(tokens)
    with _lock:
        others = [earlier for earlier, own in _numbers.items() if own != number]
        is_first_attempt = len(others) == len(_numbers)
        shared = max((common_length(prompt, earlier) for earlier in others), default=0)
        _numbers.pop(prompt, None)
        _numbers[prompt] = number
        if len(_numbers) > _MOST:
            _numbers.popitem(last=False)
    if is_first_attempt:
        report(prompt=length(prompt), shared=shared)


def number_of(prompt: bytes) -> int:
    """Of its request, for a thread that knows only the tokens."""
    return _numbers.get(prompt, 0)
