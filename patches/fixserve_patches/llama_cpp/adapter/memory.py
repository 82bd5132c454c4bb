"""The KV cache or recurrent state of a `Llama`'s one sequence.

The calls are declared here because older bindings lack them, or drop their result.
"""

import ctypes
import struct
from ctypes import c_char, c_int32, c_size_t, c_uint32, c_void_p
from functools import cache
from typing import Any

from fixserve.upstream import LazyModule
from fixserve_patches.llama_cpp.adapter.upstream import LLAMA, NATIVE, Llama, context_of, native

np: Any = LazyModule("numpy")

MEMORY = (
    context_of,
    *NATIVE.seams("_lib llama_memory_seq_pos_max"),
    LLAMA.on(">=0.3.38").seam("_requires_eval"),
)

SEQUENCE = 0
# These flags choose what llama.cpp saves or loads of a sequence.
WHOLE = 0
UNTRIMMABLE_PART = 1

_RECURRENT_KEYS = (".ssm.", ".shortconv.", ".wkv.")
_SIGNATURES = {
    "llama_model_n_swa": (c_int32, c_void_p),
    "llama_state_seq_get_size_ext": (c_size_t, c_void_p, c_int32, c_uint32),
    "llama_state_seq_get_data_ext": (c_size_t, c_void_p, c_void_p, c_size_t, c_int32, c_uint32),
    "llama_state_seq_set_data_ext": (c_size_t, c_void_p, c_void_p, c_size_t, c_int32, c_uint32),
}


@cache
def _function(name: str) -> Any:
    return ctypes.CFUNCTYPE(*_SIGNATURES[name])((name, native._lib))


def _is_hybrid(llama: Llama) -> bool:
    if hasattr(native, "llama_model_is_hybrid"):
        return bool(native.llama_model_is_hybrid(llama.model))
    return any(part in key for key in llama.metadata for part in _RECURRENT_KEYS)


class Memory:
    """A context's KV cache or recurrent state. The `Llama` refers to this, and not the reverse."""

    def __init__(self, llama: Llama) -> None:
        self.context = context_of(llama)
        # The number of tokens in the model's sliding window, or 0.
        self.window: int = _function("llama_model_n_swa")(llama.model)
        self.recurrent: bool = native.llama_model_is_recurrent(llama.model) or _is_hybrid(llama)

    @property
    def needs_checkpoints(self) -> bool:
        """Return whether a part of the state cannot be trimmed back to an earlier token."""
        return bool(self.recurrent or self.window)

    @property
    def length(self) -> int:
        """The number of positions that llama.cpp holds."""
        return int(native.llama_memory_seq_pos_max(self.context.memory, SEQUENCE)) + 1

    def clear(self) -> None:
        """Drop all positions."""
        native.llama_memory_clear(self.context.memory, False)

    def rewind(self, position: int) -> bool:
        """Trim the state back to `position` tokens, and return whether that was possible."""
        if position == 0:
            self.clear()
            return True
        length = self.length
        if length <= position:
            return length == position
        memory = self.context.memory
        # Trimming a window succeeds even when the rows that it would need are gone.
        oldest = native.llama_memory_seq_pos_min(memory, SEQUENCE)
        if self.window and not self.recurrent and oldest > max(0, position - self.window):
            return False
        return bool(native.llama_memory_seq_rm(memory, SEQUENCE, position, -1))

    def whole_size(self) -> int:
        """Return the bytes of a copy of the whole state."""
        return self.size_of(SEQUENCE, WHOLE)

    def checkpoint_size(self) -> int:
        """Return the bytes that llama.cpp copies for a checkpoint."""
        return self.size_of(SEQUENCE, UNTRIMMABLE_PART)

    def save_whole(self) -> memoryview:
        """Return a copy of the whole state."""
        return memoryview(self.copy_of(SEQUENCE, WHOLE))

    def load_whole(self, state: bytes | memoryview) -> None:
        """Replace the whole state."""
        self.clear()
        self._load(state, WHOLE)

    def save_checkpoint(self) -> bytes:
        """Return a copy of the part of the state that cannot be trimmed."""
        state = bytes(self.copy_of(SEQUENCE, UNTRIMMABLE_PART))
        if self._saves_only_whole_states():
            return state[self._recurrent_start(state) :]
        return state

    def load_checkpoint(self, state: bytes, position: int, length: int | None = None) -> None:
        """Go back to a checkpoint. The attention rows of `position` tokens must be in place.

        `length` is what the cache had when it was saved, if that is not `position`.
        """
        if self._saves_only_whole_states():
            whole = bytes(self.save_whole())
            state = whole[: self._recurrent_start(whole)] + state
        self._load(state, UNTRIMMABLE_PART)
        native.llama_memory_seq_rm(self.context.memory, SEQUENCE, position, -1)
        if self.length != (length or position):
            raise RuntimeError("the checkpoint did not load")

    def size_of(self, sequence: int, flags: int) -> int:
        """Return the bytes that llama.cpp saves of a sequence."""
        return int(_function("llama_state_seq_get_size_ext")(self.context.ctx, sequence, flags))

    def copy_of(self, sequence: int, flags: int) -> Any:
        """Return what llama.cpp saves of a sequence, as a NumPy array of bytes."""
        # ctypes would fill the buffer with zeros first, and hold the GIL for that.
        buffer = np.empty(self.size_of(sequence, flags), np.uint8)
        save = _function("llama_state_seq_get_data_ext")
        size = save(self.context.ctx, buffer.ctypes.data, len(buffer), sequence, flags)
        if not size:
            raise RuntimeError("llama.cpp could not save its state")
        buffer.resize(size, refcheck=False)
        return buffer

    def _saves_only_whole_states(self) -> bool:
        """Return whether this is an older build, which cannot save a recurrent part alone."""
        return self.recurrent and self.checkpoint_size() == self.whole_size()

    def _recurrent_start(self, whole: bytes) -> int:
        """Return the offset of the recurrent part, which comes last in a whole state."""
        # It opens with its one cell (count, position, no sequence ids), then a layout flag.
        opening = struct.pack("=IiII", 1, self.length - 1, 0, 0)
        return max(0, whole.rfind(opening))

    def _load(self, state: bytes | memoryview, flags: int) -> None:
        data = state if isinstance(state, bytes) else (c_char * len(state)).from_buffer(state)
        load = _function("llama_state_seq_set_data_ext")
        if not load(self.context.ctx, data, len(state), SEQUENCE, flags):
            raise RuntimeError("llama.cpp could not load a saved state")


def set_token_count(llama: Llama, count: int) -> None:
    """Have upstream go on after `count` tokens."""
    llama.n_tokens = count
    llama._requires_eval = True  # the logits in the context belong to another position


def has_fresh_logits(llama: Llama) -> bool:
    """Return whether upstream would sample after the held tokens without reading one again."""
    return not getattr(llama, "_requires_eval", True)
