"""The native state of a `Llama`'s one sequence.

The calls are declared here because older bindings lack them, or drop their result.
"""

import ctypes
import struct
from ctypes import c_char, c_int32, c_size_t, c_uint32, c_void_p
from functools import cache
from typing import Any

from fixserve import attached
from fixserve.upstream import LazyModule
from fixserve_patches.llama_cpp.adapter.upstream import LLAMA, NATIVE, Llama, context_of, native

np: Any = LazyModule("numpy")

MEMORY = [context_of, *NATIVE.seams("_lib llama_memory_seq_pos_max")]
MEMORY.append(LLAMA.on(">=0.3.38").seam("_requires_eval"))

_SEQUENCE = 0
_UNTRIMMABLE_PART = 1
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


class Memory:
    """A context's KV cache or recurrent state. The `Llama` keeps this, and not the reverse."""

    def __init__(self, llama: Llama) -> None:
        self._context = context_of(llama)
        self.window: int = _function("llama_model_n_swa")(llama.model)
        is_hybrid = any(part in key for key in llama.metadata for part in _RECURRENT_KEYS)
        if tells := getattr(native, "llama_model_is_hybrid", None):
            is_hybrid = tells(llama.model)
        self.recurrent: bool = native.llama_model_is_recurrent(llama.model) or is_hybrid

    @staticmethod
    def of(llama: Llama) -> "Memory":
        return attached(llama, "memory", lambda: Memory(llama))

    @property
    def needs_checkpoints(self) -> bool:
        return bool(self.recurrent or self.window)

    @property
    def length(self) -> int:
        return int(native.llama_memory_seq_pos_max(self._context.memory, _SEQUENCE)) + 1

    def clear(self) -> None:
        native.llama_memory_clear(self._context.memory, False)

    def rewind(self, position: int) -> bool:
        """Go back to `position` tokens, if the state there can be had by trimming."""
        if position == 0:
            self.clear()
            return True
        if (length := self.length) <= position:
            return length == position
        memory = self._context.memory
        # Trimming a window succeeds even when the rows that it would need are gone.
        oldest = native.llama_memory_seq_pos_min(memory, _SEQUENCE)
        if self.window and not self.recurrent and oldest > max(0, position - self.window):
            return False
        return bool(native.llama_memory_seq_rm(memory, _SEQUENCE, position, -1))

    def whole_size(self) -> int:
        return self._size(0)

    def checkpoint_size(self) -> int:
        """Return the bytes that llama.cpp copies for a checkpoint."""
        return self._size(_UNTRIMMABLE_PART)

    def save_whole(self) -> bytes:
        return self._read(0)

    def view_whole(self) -> memoryview:
        """As `save_whole`, with one copy less."""
        return self._view(0)

    def load_whole(self, state: bytes | bytearray) -> None:
        self.clear()
        self._write(state, 0)

    def save_checkpoint(self) -> bytes:
        """The state that cannot be trimmed."""
        state = self._read(_UNTRIMMABLE_PART)
        return state[self._recurrent_start(state) :] if self._saves_whole() else state

    def load_checkpoint(self, state: bytes, position: int, length: int | None = None) -> None:
        """Needs the attention rows of at least `position` tokens to be in place.

        `length` is what the cache had when it was saved, if that is not `position`.
        """
        if self._saves_whole():
            whole = self._read(0)
            state = whole[: self._recurrent_start(whole)] + state
        self._write(state, _UNTRIMMABLE_PART)
        native.llama_memory_seq_rm(self._context.memory, _SEQUENCE, position, -1)
        if self.length != (length or position):
            raise RuntimeError("the checkpoint did not load")

    def _saves_whole(self) -> bool:
        """Older builds cannot save a hybrid's recurrent part alone. It comes last in the whole."""
        return self.recurrent and self._size(_UNTRIMMABLE_PART) == self._size(0)

    def _recurrent_start(self, whole: bytes) -> int:
        # It opens with its one cell (count, position, no sequence ids), then a layout flag.
        return max(0, whole.rfind(struct.pack("=IiII", 1, self.length - 1, 0, 0)))

    def _size(self, flags: int) -> int:
        return int(_function("llama_state_seq_get_size_ext")(self._context.ctx, _SEQUENCE, flags))

    def _read(self, flags: int) -> bytes:
        return bytes(self._view(flags))

    def _view(self, flags: int) -> memoryview:
        # ctypes would fill it with zeros first, and hold the GIL for that.
        buffer = np.empty(self._size(flags), np.uint8)
        read = _function("llama_state_seq_get_data_ext")
        if not (size := read(self._context.ctx, buffer.ctypes.data, len(buffer), _SEQUENCE, flags)):
            raise RuntimeError("llama.cpp could not save its state")
        return memoryview(buffer)[:size]

    def _write(self, state: bytes | bytearray, flags: int) -> None:
        data = state if isinstance(state, bytes) else (c_char * len(state)).from_buffer(state)
        write = _function("llama_state_seq_set_data_ext")
        if not write(self._context.ctx, data, len(state), _SEQUENCE, flags):
            raise RuntimeError("llama.cpp could not load a saved state")


def set_token_count(llama: Llama, count: int) -> None:
    llama.n_tokens = count
    llama._requires_eval = True  # the logits in the context belong to another position


def has_fresh_logits(llama: Llama) -> bool:
    """Return whether upstream would sample after the held tokens without reading one again."""
    return not getattr(llama, "_requires_eval", True)


def start_over(llama: Llama) -> None:
    Memory.of(llama).clear()
    set_token_count(llama, 0)
