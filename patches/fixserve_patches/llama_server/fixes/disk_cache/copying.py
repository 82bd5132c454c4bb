"""Copies a slot into llama-server's RAM cache by way of a file, since no route does that."""

from fixserve_patches.llama_server.adapter.slot_files import Slots
from fixserve_patches.shared.disk.folder import Folder
from fixserve_patches.shared.disk.process import DISK


async def leave_copies(
    slots: Slots, folder: Folder, tokens: list[int], *, count: int, size: int
) -> int:
    """Read the tokens into a slot, make `count` copies of it, and return how many were made.

    No other request may run meanwhile. The file of about `size` bytes is removed at the end.
    """
    slot = await slots.read(tokens, cached=True)
    if slot is None:
        return 0
    with folder.new_file(size) as path:
        status = await slots.act("save", slot, path)
        DISK.allowance.spend(path.stat().st_size)
        if status != 200:
            return 0
        for made in range(count):
            # The RAM cache keeps only one of equals, so each copy ends in a token of its own.
            await slots.read([*tokens, made], cached=True)
            # Any unrelated request moves that slot there.
            slot = await slots.read([made], cached=False)
            if slot is None or await slots.act("restore", slot, path) != 200:
                return made
    return count
