"""Measures what a context holds and the disk lacks, and what it takes to copy that."""

from dataclasses import dataclass

from fixserve_patches.llama_cpp.adapter.context_state import memory_of
from fixserve_patches.llama_cpp.adapter.rows import can_copy_rows
from fixserve_patches.llama_cpp.adapter.upstream import Llama
from fixserve_patches.shared.checkpoints.tokens import length
from fixserve_patches.shared.disk import states
from fixserve_patches.shared.disk.cache_files import CacheFiles

# Each piece costs a pass over all cells and many small reads from a GPU, so it is no smaller.
PIECE_BYTES = 2**24


@dataclass(frozen=True)
class Unsaved:
    """Holds what a context holds. The disk has the rows of the first `on_disk` of its `tokens`."""

    llama: Llama
    tokens: bytes
    on_disk: int
    # This is None if llama.cpp can only copy the whole context.
    rows_per_piece: int | None
    # The memory that a copy takes, and its largest step, which cannot be interrupted.
    copy_bytes: int
    step_bytes: int
    # About this much would be written.
    file_bytes: int


def measure_unsaved(llama: Llama, tokens: bytes, cache_files: CacheFiles) -> Unsaved | None:
    """Return what the disk lacks of a context with these tokens, or None if it has it all."""
    memory = memory_of(llama)
    count = length(tokens)
    on_disk = states.reach(cache_files, tokens)
    if on_disk == count and not memory.needs_checkpoints:
        return None
    whole = memory.whole_size()
    checkpoint = memory.checkpoint_size() if memory.needs_checkpoints else 0
    all_rows = whole - checkpoint
    new_rows = all_rows * (count - on_disk) // count
    # Older builds copy the whole state for a checkpoint, and the file gets only its end.
    file_bytes = new_rows + checkpoint if all_rows > 0 else 0
    file_bytes = min(file_bytes, cache_files.folder.budget // 2)

    if can_copy_rows(llama, memory):
        # The rows of a sliding window come along with each piece, so it gets fewer and larger ones.
        piece = max(PIECE_BYTES, checkpoint // 4) if memory.window else PIECE_BYTES
        rows_per_piece = max(piece * count // all_rows, 1)
        copy_bytes = new_rows + 2 * checkpoint
        step_bytes = min(new_rows, piece) + checkpoint
    else:
        rows_per_piece = None
        copy_bytes = whole + 2 * checkpoint
        step_bytes = copy_bytes
    return Unsaved(llama, tokens, on_disk, rows_per_piece, copy_bytes, step_bytes, file_bytes)
