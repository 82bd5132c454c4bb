"""The size of the budget, and the refusal of a request that can never fit it."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

from fixserve import RequestError, record, set_note
from fixserve.errors import readable_size
from fixserve.host.activation import current_settings

_CONTROL_GROUPS = Path("/sys/fs/cgroup")
# This is glibc's M_MMAP_THRESHOLD, the size from which a block is mapped by itself.
_MMAP_THRESHOLD = -3


def physical_memory() -> int:
    """Return the bytes of the machine's memory, whatever a container may use of it."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def machine_memory() -> int:
    """Return the bytes of the machine's memory, or of the container's if that is less."""
    limits = [physical_memory()]
    own_group = Path()
    with suppress(OSError):
        groups = Path("/proc/self/cgroup").read_text()
        own_group = Path(groups.rpartition("::/")[2].strip())
    files = [group / "memory.max" for group in (own_group, *own_group.parents)]
    files.append(Path("memory/memory.limit_in_bytes"))  # the first version of control groups
    for file in files:
        with suppress(OSError, ValueError):  # "max" stands for no limit
            limits.append(int((_CONTROL_GROUPS / file).read_text()))
    return min(limits)


def budget_for(fix_id: str, weights: int, default: int | None) -> int | None:
    """Return the budget that is set, or else the default.

    It is None where nobody has set one, and the default would refuse a model that runs without it.
    """
    budget = configured_budget()
    if budget is None and default and weights < default:
        budget = default
    note_budget(fix_id, is_on=bool(budget))
    return budget


def configured_budget() -> int | None:
    """Return the budget that the user has set, if any, and have the allocator keep to it."""
    budget = current_settings().memory_bytes
    if budget is not None:
        _give_freed_memory_back()
    return budget


def note_budget(fix_id: str, *, is_on: bool) -> None:
    """Show in the status that a model has no budget, or clear that note."""
    why = "Off, as the model is not within this machine's usual memory. Set memory_bytes."
    set_note(fix_id, "" if is_on else why)


def _give_freed_memory_back() -> None:
    """Have freed blocks go back to the system.

    glibc would keep blocks of up to 32 MB, which is quicker but counts against the budget.
    """
    with suppress(AttributeError):  # other systems give large blocks back anyway
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**17)


def never_fits(fix_id: str, tokens: int, needed: int, weights: int, budget: int) -> RequestError:
    """Record the refusal of a prompt that cannot fit even alone, and return its error."""
    record(fix_id, "refused", f"a prompt of {tokens} tokens that needs {readable_size(needed)}")
    message = (
        f"A prompt of {tokens} tokens needs {readable_size(needed)} beside "
        f"{readable_size(weights)} of weights, and the memory budget is {readable_size(budget)}. "
        "Please reduce the length of the messages, or raise --memory-bytes."
    )
    # Agents shorten their history on this code.
    return RequestError("messages", message, code="context_length_exceeded")
