"""Tells what llama-server keeps in its RAM cache, into which it moves the state of idle slots."""

from fixserve_patches.llama_server.adapter.instance import Instance
from fixserve_patches.llama_server.adapter.slot_size import SlotSize

FLAG = "-cram --cache-ram CACHE_RAM"
USUAL_MEBIBYTES = 8192


def takes_idle_slots(model: Instance) -> bool:
    """Return whether any new request moves all idle slots there."""
    flags = model.flags
    setup = model.setup
    is_on = flags.switch("--cache-idle-slots CACHE_IDLE_SLOTS", "--no-cache-idle-slots")
    empties_slots = setup.slots == 1 or (bool(setup.pool) and is_on is not False)
    return empties_slots and flags.number(FLAG, USUAL_MEBIBYTES) != 0


def has_room_to_spare(model: Instance, version: str, tokens: int, copies: int = 1) -> bool:
    """Return whether so many states fit into half of it. The rest is for other conversations."""
    mebibytes = model.flags.number(FLAG, USUAL_MEBIBYTES)
    size = copies * SlotSize(model, version).for_tokens(tokens)
    return mebibytes < 0 or 2 * size <= mebibytes * 2**20
