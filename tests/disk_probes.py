"""Functions that run inside a server, for the tests of the disk cache."""

import errno
import io
import os
import sys
import threading
import time
import zlib
from pathlib import Path


def injected(lab, probe):
    """Return the options that run a probe in the process which writes, be that the gateway."""
    if not lab.environment.binary:
        return {"prepare": (probe,), "variables": {}}
    code = f"import disk_probes\ndisk_probes.{probe.__name__}()\n"
    (lab.directory / "sitecustomize.py").write_text(code)
    path = os.pathsep.join([str(lab.directory), str(Path(__file__).parent)])
    return {"variables": {"PYTHONPATH": path}}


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


def stall_a_write():
    """Inject a disk that finishes only as many cache files as the file `most-files` says."""
    replace = Path.replace
    most = int(Path("most-files").read_text())

    def is_over_the_limit(path):
        return path.exists() and len(list(path.parent.glob("*.v[0-9]*"))) >= most

    def stalled_replace(path, target):
        while path.name.startswith("unfinished-") and is_over_the_limit(path):
            time.sleep(0.01)
        return replace(path, target)

    Path.replace = stalled_replace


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

    copy_of = Memory.copy_of

    def noted(memory, sequence, flags):
        Path("copied").touch()
        return copy_of(memory, sequence, flags)

    Memory.copy_of = noted
    DISK.write_queue.room = 1000
    write_after_every_turn()


def copy_only_whole_contexts():
    """Injected: the release of llama-cpp-python is newer than any that fixserve knows."""
    import llama_cpp  # noqa: F401  fixserve is lent on its import
    from packaging.version import Version

    from fixserve_patches.llama_cpp.adapter import rows

    rows._NEWEST_KNOWN_RELEASE = Version("0")


def hold_the_first_piece_until_a_request():
    """Injected: pieces are small, and the first lasts until a request has arrived.

    The file `events` gets a line for each piece, with its range, and for each decode.
    """
    from llama_cpp._internals import LlamaContext

    from fixserve_patches.llama_cpp.fixes.disk_cache import codec, unsaved
    from fixserve_patches.llama_cpp.state import PROCESS

    copy_rows = codec.copy_rows
    decode = LlamaContext.decode

    def note(*words):
        with open("events", "a") as file:
            print(*words, file=file)

    def held_copy_rows(memory, start, stop):
        is_first = "piece" not in Path("events").read_text()
        note("piece", start, stop)
        while is_first and not PROCESS.pauses.is_busy:
            time.sleep(0.01)
        return copy_rows(memory, start, stop)

    def noted_decode(context, batch):
        note("decode")
        return decode(context, batch)

    unsaved.PIECE_BYTES = 2**15
    codec.copy_rows = held_copy_rows
    LlamaContext.decode = noted_decode
    write_after_every_turn()


def rows_in_pieces_and_whole(path, options):
    """Return whether pieces give the bytes of a whole copy, and leave the context as it was.

    It is None for a context that cannot be copied in pieces.
    """
    from fixserve_compat.llama_cpp.serving import load

    llama = load(path, **options)

    from fixserve_patches.llama_cpp.adapter.context_state import memory_of
    from fixserve_patches.llama_cpp.adapter.rows import can_copy_rows
    from fixserve_patches.llama_cpp.adapter.upstream import packed_tokens
    from fixserve_patches.llama_cpp.fixes.disk_cache.codec import ContextCopy

    llama.eval(list(range(1000, 1100)))
    memory = memory_of(llama)
    if not can_copy_rows(llama, memory):
        return None

    def files_of(copy):
        snapshot = copy.as_snapshot(None)
        checkpoints = [b"".join(each.encode()) for each in snapshot.checkpoints.values()]
        return [b"".join(snapshot.rows(10, 100)), b"".join(snapshot.rows(45, 50)), checkpoints]

    whole = ContextCopy(memory, packed_tokens(llama), {})
    whole.copy_whole()
    before = bytes(memory.save_whole())
    in_pieces = ContextCopy(memory, packed_tokens(llama), {})
    in_pieces.copy_in_pieces(10, 32, must_stop=lambda: False)
    # No cell still belongs to the spare sequence, which would keep it from being used again.
    is_clean = memory.size_of(1, 0) == memory.size_of(2, 0)
    is_unchanged = is_clean and bytes(memory.save_whole()) == before
    return [files_of(in_pieces) == files_of(whole), is_unchanged]


def note_kept_system_prompts():
    """Leave the file `kept` once a system prompt has got a copy of its own."""
    import llama_cpp  # noqa: F401  fixserve is lent on its import

    from fixserve_patches.shared.checkpoints.store import CheckpointStore

    keep = CheckpointStore.keep_system_prompt

    def noted(*arguments):
        Path("kept").touch()
        keep(*arguments)

    CheckpointStore.keep_system_prompt = noted
