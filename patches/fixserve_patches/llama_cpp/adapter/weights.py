"""Tracks a program's changes to a loaded model: LoRA adapters, control vectors, attention."""

import ctypes
import hashlib
import secrets
from typing import NamedTuple

from fixserve_patches.llama_cpp.adapter.upstream import LLAMA, Llama, address_of, native
from fixserve_patches.shared.disk.identity import digest, fingerprint, model_files

_own_adapter_of = LLAMA.attribute("_lora_adapter")
WEIGHTS = (_own_adapter_of,)


class ControlVector(NamedTuple):
    """The arguments with which a control vector was set."""

    values: bytes
    width: int
    first_layer: int
    last_layer: int


def adapter_identity(path: str | None) -> str:
    """Return a name for the adapter in this file, which holds in another process too."""
    return digest(fingerprint(model_files(path)))


class Weights:
    """The changes that are in force on one context.

    `key` names them, in a way that holds in another process too. `adapter_identities` has the
    identity of each adapter that this process has loaded, by its address.
    """

    def __init__(self, llama: Llama, adapter_identities: dict[int, str]) -> None:
        self._adapter_identities = adapter_identities
        # The scale of each adapter that is set, by the adapter's address.
        self.scales: dict[int, float] = {}
        self.control_vector: ControlVector | None = None
        self.is_causal: bool | None = None
        if adapter := address_of(_own_adapter_of(llama)):
            adapter_identities[adapter] = adapter_identity(llama.lora_path)
            self.scales[adapter] = ctypes.c_float(llama.lora_scale).value
        self.update_key()
        self._key_as_loaded = self.key

    @property
    def are_as_loaded(self) -> bool:
        """Return whether the model computes as it did when it was loaded."""
        return self.key == self._key_as_loaded

    def update_key(self) -> None:
        """Name the changes anew, after one of them has been made."""
        # An adapter of unknown origin gets a name that nothing else has.
        adapters = sorted(
            (self._adapter_identities.setdefault(adapter, secrets.token_hex()), scale)
            for adapter, scale in self.scales.items()
            if scale
        )
        values = b""
        shape: list[int] = []
        if vector := self.control_vector:
            values = vector.values
            shape = [vector.width, vector.first_layer, vector.last_layer]
        self.key: str = digest(adapters, hashlib.sha256(values).digest(), shape, self.is_causal)

    def set_on(self, context: object) -> None:
        """Make the same changes to another context of this model."""
        is_oldest = not hasattr(native, "llama_set_adapters_lora")
        pointer = native.llama_adapter_lora_p_ctypes
        handles = [ctypes.cast(address, pointer) for address in self.scales]
        if is_oldest:
            for adapter, scale in zip(handles, self.scales.values(), strict=True):
                native.llama_set_adapter_lora(context, adapter, scale)
        elif handles:
            adapters = (pointer * len(handles))(*handles)
            scales = (ctypes.c_float * len(handles))(*self.scales.values())
            native.llama_set_adapters_lora(context, adapters, len(handles), scales)
        if vector := self.control_vector:
            count = len(vector.values) // ctypes.sizeof(ctypes.c_float)
            values = (ctypes.c_float * count).from_buffer_copy(vector.values)
            apply = native.llama_apply_adapter_cvec if is_oldest else native.llama_set_adapter_cvec
            apply(context, values, count, vector.width, vector.first_layer, vector.last_layer)
        if self.is_causal is not None:
            native.llama_set_causal_attn(context, self.is_causal)
