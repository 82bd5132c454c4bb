"""Raises the limit on open files, which is only 256 for a new process on macOS."""

import resource
from contextlib import suppress

# Some releases of macOS allow no more than the second.
_WANTED = (2**16, 10240)


def allow_many_descriptors() -> None:
    """Raise the soft limit to the first of the wanted values that the system accepts."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _WANTED:
        if not 0 < soft < wanted:
            return
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            return
