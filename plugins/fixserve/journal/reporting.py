"""Lets code that works on a request report facts about it to the journal.

Behind a gateway the journal is the gateway's, and a Python server writes to it through a pipe.
"""

import json
import os
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from fixserve.errors import ApiError
from fixserve.journal.entries import JOURNAL
from fixserve.journal.facts import Facts
from fixserve.journal.failures import failure_of
from fixserve.private_socket import private_folder
from fixserve.upstream import Scoped

if TYPE_CHECKING:
    from typing import Unpack

PIPE_NAME = "journal"
# A gateway gives its child the number of a request in this header.
HEADER = "x-fixserve-request"

# The number of the request that this task or thread works on.
working_on = Scoped[int]()


def report(number: int | None = None, /, **facts: "Unpack[Facts]") -> None:
    """Add facts to the entry of request `number`, by default the current one.

    This never waits. Facts that a full pipe does not take are lost.
    """
    number = number or working_on.get()
    if not number:
        return
    pipe = gateway_pipe()
    if pipe is None:
        JOURNAL.learn(number, facts)
        return
    with suppress(OSError):
        os.write(pipe, f"{json.dumps([number, facts])}\n".encode())


def note_error(number: int, error: ApiError | None) -> None:
    """Note how a request's latest attempt has ended, in this process's own journal."""
    if entry := JOURNAL.entry_of(number):
        entry.failure = failure_of(error) if error else None


@cache
def gateway_pipe() -> int | None:
    """Open the pipe to the gateway's journal once. Return its descriptor, or None without one."""
    if folder := private_folder():
        with suppress(OSError):
            return os.open(folder / PIPE_NAME, os.O_RDWR | os.O_NONBLOCK)
    return None
