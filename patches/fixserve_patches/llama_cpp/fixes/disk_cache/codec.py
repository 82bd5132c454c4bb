"""Turns a `Llama`'s context into a snapshot for the disk, and loads a state from there.

A whole state in llama.cpp is its full-attention rows, followed by a checkpoint.
"""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import NamedTuple

from fixserve_patches.llama_cpp.adapter import state_layout as layout
from fixserve_patches.llama_cpp.adapter.memory import Memory
from fixserve_patches.llama_cpp.adapter.rows import copy_rows
from fixserve_patches.shared.checkpoints.tokens import length, prefix
from fixserve_patches.shared.disk.cache_files import CacheFiles
from fixserve_patches.shared.disk.states import Checkpoint, Encoded, Rows, Snapshot, State


class _Piece(NamedTuple):
    """The rows of the tokens from `start` on."""

    start: int
    cells: layout.Cells


class ContextCopy:
    """A copy of a context that holds these `tokens`, with its earlier `checkpoints`.

    Either way of copying raises ValueError for a state in a layout that is not known.
    """

    def __init__(self, memory: Memory, tokens: bytes, checkpoints: Mapping[int, bytes]) -> None:
        self._memory = memory
        self._checkpoints = dict(checkpoints)
        self._pieces: list[_Piece] = []
        self._row_bytes = 0
        self._ends_with_its_tokens = memory.length == length(tokens)
        if memory.needs_checkpoints and not self._ends_with_its_tokens:
            # The state has gone on, as through rejected draft tokens.
            tokens = prefix(tokens, max(checkpoints, default=0))
        self._tokens = tokens

    def copy_whole(self) -> None:
        """Copy all of the context in one step."""
        whole = self._memory.save_whole()
        end = len(whole)
        if self._memory.needs_checkpoints:
            end -= len(_without_opening(self._copy_checkpoint()))
        if end == len(layout.opening_of(whole)):  # the model has no full attention
            return
        cells = layout.parse(whole[:end])
        if cells is None or cells.count != self._memory.length:
            raise layout.UnknownLayoutError
        self._pieces.append(_Piece(0, cells))
        self._row_bytes = end

    def copy_in_pieces(self, first_row: int, step: int, must_stop: Callable[[], bool]) -> bool:
        """Copy the rows from `first_row` on, `step` at a time, and then the checkpoint.

        Return False if it has given up between two pieces, because of `must_stop`.
        """
        end = length(self._tokens)
        # Even a copy that is made for its checkpoint has a row, which shows the size of the others.
        first_row = max(min(first_row, end - 1), 0)
        for start in range(first_row, end, step):
            if must_stop():
                return False
            cells = copy_rows(self._memory, start, min(start + step, end))
            self._pieces.append(_Piece(start, cells))
            self._row_bytes += cells.nbytes
        if self._memory.needs_checkpoints and self._ends_with_its_tokens:
            if must_stop():
                return False
            self._copy_checkpoint()
        return True

    def as_snapshot(self, cache_files: CacheFiles) -> Snapshot:
        """Return the finished copy as a snapshot."""
        window = self._memory.window if self._pieces else 0
        checkpoints = {
            position: Checkpoint(len(state), partial(_encode_checkpoint, state, window))
            for position, state in self._checkpoints.items()
        }
        return Snapshot(
            cache_files=cache_files,
            tokens=self._tokens,
            anchor=length(self._tokens),
            rows=partial(_encode_rows, list(self._pieces)),
            row_bytes=self._row_bytes,
            checkpoints=checkpoints,
            first_row=self._pieces[0].start if self._pieces else 0,
        )

    def release(self) -> None:
        """Let go of the pieces one by one, so that other threads can run in between."""
        while self._pieces:
            self._pieces.pop()

    def _copy_checkpoint(self) -> bytes:
        checkpoint = self._memory.save_checkpoint()
        if self._ends_with_its_tokens:
            self._checkpoints[length(self._tokens)] = checkpoint
        return checkpoint


def load(memory: Memory, state: State) -> None:
    """Put a state into the context. It raises ValueError or RuntimeError for one that is unfit."""
    checkpoint = state.checkpoint or b""
    first = next(state.rows)
    if first.encoded:
        stretches = (_wanted_cells(rows) for rows in chain([first], state.rows))
        memory.load_whole(layout.join(stretches, state.position, _without_opening(checkpoint)))
    else:  # the model has no full attention
        memory.load_whole(checkpoint)
    if memory.length != state.position:
        raise ValueError("the rows do not reach the position")


def _wanted_cells(rows: Rows) -> layout.Cells:
    cells = layout.parse(rows.encoded)
    if cells is None:
        raise ValueError("the rows are in a layout that is not known")
    return cells.cut(rows.first, rows.last)


def _without_opening(checkpoint: bytes) -> bytes:
    return checkpoint[len(layout.opening_of(checkpoint)) :]


def _encode_rows(pieces: list[_Piece], start: int, stop: int) -> Encoded:
    stretches = [
        piece.cells.cut(max(start - piece.start, 0), stop - piece.start)
        for piece in pieces
        if piece.start < stop and start < piece.start + piece.cells.count
    ]
    return layout.encode(stretches) if stretches else ()


def _encode_checkpoint(checkpoint: bytes, window: int) -> Encoded:
    """Leave out the rows that have left the sliding window, which older builds save too."""
    cells = layout.parse(checkpoint) if window else None
    if cells is None or cells.count <= window:
        return [checkpoint]
    return layout.encode([cells.cut(cells.count - window, cells.count)])
