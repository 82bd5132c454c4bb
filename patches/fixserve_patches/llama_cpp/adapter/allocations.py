"""The buffers that llama.cpp allocates for a model and its context.

Its C API does not list them, but every release logs each one's purpose, size and buffer type.
"""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from fixserve import Namespace
from fixserve_patches.llama_cpp.adapter.upstream import NATIVE, native

_LOGGER = Namespace("llama_cpp._logger")
ALLOCATIONS = (_LOGGER.seam("llama_log_callback"), *NATIVE.seams("llama_log_set _lib"))

_BUFFER = re.compile(r"^[\w~:]+: +(\S+) +(\w[\w ]*) buffer size = +([\d.]+) MiB")
_CACHE = re.compile(r"^[\w~:]+: size = +([\d.]+) MiB \( *(\d+) cells.*\), K ")
# The log rounds to hundredths of a MiB.
_ROUNDING = 0.005


@dataclass(frozen=True)
class Buffer:
    """A buffer of a type such as CUDA0. Its `purpose` is "model", "KV", "RS" or the like."""

    name: str
    purpose: str
    nbytes: int


@dataclass
class Allocations:
    """The buffers so far. `row_bytes` is what a token takes in all KV caches, wherever they lie."""

    buffers: list[Buffer] = field(default_factory=list)
    row_bytes: float = 0

    def read(self, line: str) -> None:
        """Take note of a line of the log, if it is about a buffer or a KV cache."""
        if found := _BUFFER.match(line):
            buffer = Buffer(found[1], found[2], _bytes(found[3]))
            if buffer.purpose == "compute":  # it may be reserved again, in place of the first
                same = (buffer.name, buffer.purpose)
                self.buffers = [old for old in self.buffers if (old.name, old.purpose) != same]
            self.buffers.append(buffer)
        elif found := _CACHE.match(line):
            self.row_bytes += _bytes(found[1]) / max(int(found[2]), 1)


def _bytes(mebibytes: str) -> int:
    return int((float(mebibytes) + _ROUNDING) * 2**20)


def _current_logger() -> tuple[Any, ctypes.c_void_p]:
    """Return the log's callback and its data. The oldest release cannot be asked for them."""
    data = ctypes.c_void_p()
    if not hasattr(native._lib, "llama_log_get"):
        return import_module(_LOGGER.path).llama_log_callback, data
    address = ctypes.c_void_p()
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
    get = prototype(("llama_log_get", native._lib))
    get(ctypes.byref(address), ctypes.byref(data))
    return ctypes.cast(address, native.llama_log_callback), data


class LogReader:
    """Reads llama.cpp's log into `allocations`, and passes it on to where it went before."""

    def __init__(self) -> None:
        self.allocations = Allocations()
        self._is_quiet = False
        self._usual, self._usual_data = _current_logger()
        self._callback = native.llama_log_callback(self._on_line)

    def __enter__(self) -> "LogReader":
        native.llama_log_set(self._callback, ctypes.c_void_p())
        return self

    def __exit__(self, *exception: object) -> None:
        native.llama_log_set(self._usual, self._usual_data)

    @contextmanager
    def trial(self) -> Iterator[Allocations]:
        """Yield what is allocated so far plus what the block allocates, and then forget that."""
        kept = self.allocations
        self.allocations = Allocations(list(kept.buffers), kept.row_bytes)
        self._is_quiet = True
        try:
            yield self.allocations
        finally:
            self.allocations = kept
            self._is_quiet = False

    def _on_line(self, level: int, text: bytes, user_data: object) -> None:
        self.allocations.read(text.decode(errors="replace"))
        if not self._is_quiet:
            self._usual(level, text, self._usual_data)
