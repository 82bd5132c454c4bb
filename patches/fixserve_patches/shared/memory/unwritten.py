"""Counts the memory that only the disk cache's write queue still holds, and frees it."""

from collections.abc import Collection

from fixserve_patches.shared.checkpoints.tokens import common_length
from fixserve_patches.shared.disk.process import DISK


def free_unwritten(room: int, stored: Collection[bytes], running: Collection[bytes]) -> None:
    """Let go of the unwritten states that the caches have dropped, unless they fit `room`.

    `stored` are the tokens of what the caches hold, whose memory the queue only shares. A state
    that one of the `running` prompts goes on from is not written, since its successor will be.
    """
    dropped = [snapshot for snapshot in DISK.write_queue.snapshots if snapshot.tokens not in stored]
    if sum(snapshot.nbytes for snapshot in dropped) <= room:
        return
    superseded = [
        snapshot
        for snapshot in dropped
        if any(common_length(snapshot.tokens, prompt) >= snapshot.anchor for prompt in running)
    ]
    DISK.write_queue.release(superseded, write=False)
    others = [snapshot for snapshot in dropped if snapshot not in superseded]
    if sum(snapshot.nbytes for snapshot in others) > room:
        DISK.write_queue.release(others, write=True)
