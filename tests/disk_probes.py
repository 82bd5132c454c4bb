"""Runs inside a server under test."""

import errno
import sys
import threading
import time
from pathlib import Path


def write_after_every_turn():
    """The fixes are imported later than this runs."""

    def shorten_the_pause():
        while True:
            for name, module in [*sys.modules.items()]:
                if name.startswith("fixserve_patches.") and "IDLE_SECONDS" in vars(module):
                    module.IDLE_SECONDS = 0
            time.sleep(0.5)

    threading.Thread(target=shorten_the_pause, daemon=True).start()


def fill_the_disk():
    """Injected: each write stops half-way."""
    write = Path.write_bytes

    def write_half(path, data):
        write(path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    Path.write_bytes = write_half
