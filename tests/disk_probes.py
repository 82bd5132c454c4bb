"""Functions that run inside a server, for the tests of the disk cache."""

import errno
import io
import sys
import threading
import time
import zlib
from pathlib import Path


def write_after_every_turn():
    """Take away the idle time before a write, once the fixes have been imported."""

    def shorten_the_pause():
        while True:
            for name, module in list(sys.modules.items()):
                if name.startswith("fixserve_patches.") and "IDLE_SECONDS" in vars(module):
                    module.IDLE_SECONDS = 0
            time.sleep(0.1)

    threading.Thread(target=shorten_the_pause, daemon=True).start()


def fill_the_disk():
    """Inject a full disk, so that each write to a cache file stops half-way."""
    open_file = Path.open

    class Full(io.FileIO):
        def write(self, data):
            super().write(data[: len(data) // 2])
            raise OSError(errno.ENOSPC, "No space left on device")

    def open_full(path, *arguments, **options):
        is_new = path.name.startswith("unfinished-")
        return Full(path, "r+") if is_new else open_file(path, *arguments, **options)

    Path.open = open_full


def decode_beside_clear_cache():
    """Return whether each array decodes rightly while another thread clears MLX's cache.

    mlx-vlm clears it on its main thread after each reply.
    """
    import mlx.core as mx
    import mlx_vlm  # noqa: F401  fixserve is lent on its import

    from fixserve_patches.mlx import disk_codec

    kinds = (mx.bool_, mx.uint8, mx.uint32, mx.int32, mx.int64, mx.float16, mx.bfloat16, mx.float32)
    arrays = [mx.arange(105).reshape(3, 5, 7).astype(kind) for kind in kinds] + [mx.array(7)]
    encoded = b"".join(disk_codec._encode(arrays))
    done = threading.Event()

    def clear():
        while not done.wait(0.0001):
            mx.clear_cache()

    threading.Thread(target=clear, daemon=True).start()
    for _ in range(300):
        decoded = disk_codec._decode(encoded)
    done.set()
    pairs = zip(decoded, arrays, strict=True)
    return [
        ours.dtype == given.dtype and mx.array_equal(ours, given).item() for ours, given in pairs
    ]


def hold_up_saves():
    """Inject a checksum of a state that takes for as long as the file `hold` exists."""
    crc32 = zlib.crc32

    def slow_crc32(data, value=0):
        while len(data) > 2**16 and Path("hold").exists():
            Path("held").touch()
            time.sleep(0.01)
        return crc32(data, value)

    zlib.crc32 = slow_crc32
    write_after_every_turn()


def leave_no_room():
    """Inject a memory budget with no room for a copy. Making one leaves the file `copied`."""
    import llama_cpp  # noqa: F401  fixserve is lent on its import

    from fixserve_patches.llama_cpp.adapter.memory import Memory
    from fixserve_patches.shared.disk.process import DISK

    view_whole = Memory.view_whole

    def noted(memory):
        Path("copied").touch()
        return view_whole(memory)

    Memory.view_whole = noted
    DISK.write_queue.room = 1000
    write_after_every_turn()
