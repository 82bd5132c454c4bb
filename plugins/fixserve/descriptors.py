"""Raises the limit on open files, which is only 256 for a new process on macOS."""

import resource
from contextlib import suppress

# Some releases of macOS allow no more than the second.
_WANTED = (2**16, 10240)


def allow_many_descriptors() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _WANTED:
        with suppress(ValueError, OSError):
            if 0 < soft < wanted:
                allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            return
