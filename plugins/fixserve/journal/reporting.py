"""How code that works on a request tells the journal about it.

Behind a gateway the journal is the gateway's, and a Python server writes to it through a pipe.
"""

import json
import os
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from fixserve.journal.entries import JOURNAL, Facts
from fixserve.private_socket import private_folder
from fixserve.upstream import Scoped

if TYPE_CHECKING:
    from typing import Unpack

PIPE_NAME = "journal"
# In which a gateway gives its child the number of a request.
HEADER = "x-fixserve-request"

# The number of the request that this task or thread works on.
working_on = Scoped[int]()


def report(number: int | None = None, /, **facts: "Unpack[Facts]") -> None:
    """It never waits. What a full pipe does not take is lost."""
    if not (number := number or working_on.get()):
        return
    if (pipe := gateway_pipe()) is None:
        JOURNAL.learn(number, facts)
        return
    with suppress(OSError):
        os.write(pipe, f"{json.dumps([number, facts])}\n".encode())


@cache
def gateway_pipe() -> int | None:
    if folder := private_folder():
        with suppress(OSError):
            return os.open(folder / PIPE_NAME, os.O_RDWR | os.O_NONBLOCK)
    return None
