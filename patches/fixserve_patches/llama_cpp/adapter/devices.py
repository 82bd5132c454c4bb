"""Asks ggml, through the library that is loaded, whose memory each of its buffers lies in."""

import ctypes
import re
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from fixserve_patches.llama_cpp.adapter.upstream import native

# The other types are the CPU, its accelerators and integrated GPUs. Their numbers vary by release.
_GPU = 1
_METAL = ("Metal", "MTL")
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_backend_dev_count": (c_size_t,),
    "ggml_backend_dev_get": (c_void_p, c_size_t),
    "ggml_backend_dev_type": (c_int, c_void_p),
    "ggml_backend_dev_memory": (None, c_void_p, c_void_p, c_void_p),
    "ggml_backend_dev_backend_reg": (c_void_p, c_void_p),
    "ggml_backend_dev_buffer_type": (c_void_p, c_void_p),
    "ggml_backend_reg_name": (c_char_p, c_void_p),
    "ggml_backend_buft_name": (c_char_p, c_void_p),
    "ggml_backend_buft_is_host": (c_bool, c_void_p),
}


class Place(Enum):
    """Says where a buffer lies."""

    # A page takes memory once it is used.
    HOST = auto()
    # An integrated GPU, as on Apple silicon, holds this part of the host's memory from the start.
    WIRED = auto()
    # This is a discrete GPU's own memory, or another machine's.
    ELSEWHERE = auto()


@dataclass(frozen=True)
class Device:
    """A GPU. The name of each of its buffers contains `buffer_name`.

    `working_set` is the memory that Metal recommends to stay within.
    """

    buffer_name: str
    place: Place
    working_set: int | None = None


def ask(function: str, *arguments: object) -> Any:
    """Call a function of ggml's, which the bindings do not declare."""
    prototype = ctypes.CFUNCTYPE(*_SIGNATURES[function])
    return prototype((function, native._lib))(*arguments)


def gpus() -> list[Device]:
    """Return the devices whose buffers are not the CPU's."""
    found = []
    for index in range(ask("ggml_backend_dev_count")):
        handle = ask("ggml_backend_dev_get", index)
        buffer_type = ask("ggml_backend_dev_buffer_type", handle)
        if buffer_type and not ask("ggml_backend_buft_is_host", buffer_type):
            found.append(_device(handle, ask("ggml_backend_buft_name", buffer_type).decode()))
    return found


def holder_of(buffer_name: str, devices: list[Device]) -> Device | None:
    """Return the GPU that holds a buffer such as MTL0_Mapped. CUDA_Host is the host's."""
    for device in devices:
        if re.search(rf"{re.escape(device.buffer_name)}(?!\d)", buffer_name):
            return device
    return None


def _device(handle: int, buffer_name: str) -> Device:
    registration = ask("ggml_backend_dev_backend_reg", handle)
    back_end = ask("ggml_backend_reg_name", registration).decode()
    # Metal's buffers are private on an Intel Mac's discrete GPU.
    if back_end in _METAL and not buffer_name.endswith("_Private"):
        free = c_size_t()
        total = c_size_t()
        ask("ggml_backend_dev_memory", handle, ctypes.byref(free), ctypes.byref(total))
        return Device(buffer_name, Place.WIRED, total.value or None)
    is_discrete = ask("ggml_backend_dev_type", handle) == _GPU
    return Device(buffer_name, Place.ELSEWHERE if is_discrete else Place.WIRED)
