"""Copies the full-attention rows of some of a context's tokens, and leaves the others alone.

llama.cpp saves only whole sequences, in one call that cannot be interrupted. But a cell of its KV
cache can belong to several sequences, at no cost in memory. So the wanted cells join a spare
sequence for a moment, and that one is saved.

The context was made for one sequence, so llama.cpp does not promise this, and it aborts the
process on what it does not support. `can_copy_rows` therefore allows only what is known to work.
"""

from packaging.version import Version

from fixserve_patches.llama_cpp.adapter import state_layout
from fixserve_patches.llama_cpp.adapter.memory import SEQUENCE, UNTRIMMABLE_PART, WHOLE, Memory
from fixserve_patches.llama_cpp.adapter.upstream import (
    NATIVE,
    Llama,
    architecture_of,
    native,
    release,
)

ROWS = NATIVE.seams("llama_memory_seq_cp llama_memory_seq_keep")

_SPARE_SEQUENCE = 1
# Before raising this, read each `seq_cp` and `state_write` in that release's llama.cpp.
_NEWEST_KNOWN_RELEASE = Version("0.3.38")
# Some other hybrids, such as DeepSeek-V4, have a kind of cache that aborts on a range of tokens.
_PLAIN_HYBRIDS = frozenset(
    {
        "falcon-h1",
        "granitehybrid",
        "jamba",
        "kimi-linear",
        "lfm2",
        "lfm2moe",
        "nemotron_h",
        "nemotron_h_moe",
        "plamo2",
        "qwen35",
        "qwen35moe",
        "qwen3next",
    }
)


def can_copy_rows(llama: Llama, memory: Memory) -> bool:
    """Return whether `copy_rows` may be used on this context, which must not be empty."""
    if release() > _NEWEST_KNOWN_RELEASE or llama.context_params.n_seq_max != 1:
        return False
    if memory.recurrent and architecture_of(llama) not in _PLAIN_HYBRIDS:
        return False
    # Where a checkpoint is as large as the whole state, the rows cannot be told from the rest.
    return not memory.needs_checkpoints or memory.checkpoint_size() < memory.whole_size()


def copy_rows(memory: Memory, start: int, stop: int) -> state_layout.Cells:
    """Return the rows of the tokens from `start` to `stop`, as a whole state would hold them.

    It raises ValueError if they are in a layout that is not known.
    """
    handle = memory.context.memory
    native.llama_memory_seq_cp(handle, SEQUENCE, _SPARE_SEQUENCE, start, stop)
    try:
        state = memory.copy_of(_SPARE_SEQUENCE, WHOLE)
        if memory.needs_checkpoints:
            # What cannot be trimmed follows the rows, and is not wanted here.
            untrimmable = memory.size_of(_SPARE_SEQUENCE, UNTRIMMABLE_PART)
            untrimmable -= len(state_layout.opening_of(state))
            state.resize(len(state) - untrimmable, refcheck=False)
    finally:
        if memory.recurrent:  # a recurrent cache refuses to remove a sequence that it cannot have
            native.llama_memory_seq_keep(handle, SEQUENCE)
        else:
            native.llama_memory_seq_rm(handle, _SPARE_SEQUENCE, -1, -1)
    cells = state_layout.parse_spare_sequence(state)
    if cells is None or cells.count != stop - start:
        raise state_layout.UnknownLayoutError
    return cells
