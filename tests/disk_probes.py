"""Runs inside a server under test."""

import errno
from pathlib import Path


def write_after_every_turn():
    from fixserve_patches.features.disk import backlog

    backlog.IDLE_SECONDS = 0


def fill_the_disk():
    """Injected: each write stops half-way."""
    write = Path.write_bytes

    def write_half(path, data):
        write(path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    Path.write_bytes = write_half
