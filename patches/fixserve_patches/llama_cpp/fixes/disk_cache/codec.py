"""A `Llama`'s context as a snapshot for the disk, and back."""

from collections.abc import Mapping
from functools import partial
from itertools import chain

from fixserve_patches.llama_cpp.adapter import state_layout as layout
from fixserve_patches.llama_cpp.adapter.memory import Memory
from fixserve_patches.shared.checkpoints.tokens import length, prefix
from fixserve_patches.shared.disk.cache_files import CacheFiles
from fixserve_patches.shared.disk.states import Checkpoint, Encoded, Rows, Snapshot, State


def snapshot_of(
    cache_files: CacheFiles, memory: Memory, tokens: bytes, checkpoints: Mapping[int, bytes]
) -> Snapshot:
    """A whole state is its rows, and then a checkpoint. It raises ValueError for another kind."""
    whole, saved = memory.view_whole(), dict(checkpoints)
    end = len(whole)
    if memory.needs_checkpoints:
        latest = memory.save_checkpoint()
        end -= len(_without_opening(latest))
        saved |= {length(tokens): latest} if memory.length == length(tokens) else {}
        tokens = prefix(tokens, max(saved, default=0))
    if end == len(layout.opening_of(whole)):  # a model with no full attention
        return Snapshot(cache_files, tokens, length(tokens), lambda *_: (), 0, _encoded(saved, 0))
    if (cells := layout.parse(whole[:end])) is None or len(cells.order) != memory.length:
        raise ValueError("llama.cpp saves this model's state in a layout that is not known")

    def rows(start: int, stop: int) -> Encoded:
        return cells.cut(start, stop).encoded()

    return Snapshot(cache_files, tokens, length(tokens), rows, end, _encoded(saved, memory.window))


def load(memory: Memory, state: State) -> None:
    whole: bytes | bytearray = state.checkpoint or b""
    if (first := next(state.rows)).encoded:
        stretches = map(_cells_in, chain([first], state.rows))
        whole = layout.joined(stretches, state.position, _without_opening(state.checkpoint or b""))
    memory.load_whole(whole)
    if memory.length != state.position:
        raise ValueError("the rows do not reach the position")


def _cells_in(rows: Rows) -> layout.Cells:
    if (cells := layout.parse(rows.encoded)) is None:
        raise ValueError("the rows are in a layout that is not known")
    return cells.cut(rows.first, rows.last)


def _without_opening(checkpoint: bytes) -> bytes:
    return checkpoint[len(layout.opening_of(checkpoint)) :]


def _encoded(checkpoints: Mapping[int, bytes], window: int) -> dict[int, Checkpoint]:
    return {
        at: Checkpoint(len(state), partial(_within, window, state))
        for at, state in checkpoints.items()
    }


def _within(window: int, checkpoint: bytes) -> Encoded:
    """Older builds also save the rows that have left the window."""
    cells = layout.parse(checkpoint) if window else None
    if cells is None or (count := len(cells.order)) <= window:
        return [checkpoint]
    return cells.cut(count - window, count).encoded()
