"""Follows what a program changes about a loaded model: LoRA adapters, control vectors, attention.

llama.cpp cannot be asked for these, so the low-level calls that set them are watched.
"""

import ctypes
import hashlib
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from fixserve import Wrap, attached
from fixserve_patches.llama_cpp.adapter.upstream import (
    LLAMA,
    NATIVE,
    Llama,
    address_of,
    context_of,
    native,
)
from fixserve_patches.shared.disk.identity import digest, fingerprint, model_files

_own_adapter_of = LLAMA.attribute("_lora_adapter")
WEIGHTS = (context_of, _own_adapter_of)

_OLDEST = "<0.3.17"
_LATER = ">=0.3.17"

_by_context = WeakValueDictionary[int, "Weights"]()
# What each loaded adapter was read from, by its address.
_sources: dict[int, str] = {}


class _ControlVector(NamedTuple):
    values: bytes
    width: int
    first_layer: int
    last_layer: int


class Weights:
    """The changes that are in force on one context.

    `key` names them, in a way that holds in another process too. `scales` has each adapter by
    its address.
    """

    def __init__(self, llama: Llama) -> None:
        self.scales: dict[int, float] = {}
        self.control_vector: _ControlVector | None = None
        self.is_causal: bool | None = None
        if adapter := address_of(_own_adapter_of(llama)):
            _sources[adapter] = _source_of(llama.lora_path)
            self.scales[adapter] = ctypes.c_float(llama.lora_scale).value
        self.update_key()
        self._key_as_loaded = self.key
        _by_context[address_of(context_of(llama).ctx)] = self

    @staticmethod
    def of(llama: Llama) -> "Weights":
        return attached(llama, "weights", lambda: Weights(llama))

    @property
    def are_as_loaded(self) -> bool:
        return self.key == self._key_as_loaded

    def update_key(self) -> None:
        # An adapter of unknown origin gets a name that nothing else has.
        adapters = sorted(
            (_sources.setdefault(adapter, secrets.token_hex()), scale)
            for adapter, scale in self.scales.items()
            if scale
        )
        values, *layers = self.control_vector or (b"",)
        self.key: str = digest(adapters, hashlib.sha256(values).digest(), layers, self.is_causal)

    def set_on(self, context: object) -> None:
        """Make the same changes to another context of this model."""
        is_oldest = not hasattr(native, "llama_set_adapters_lora")
        pointer = native.llama_adapter_lora_p_ctypes
        handles = [ctypes.cast(address, pointer) for address in self.scales]
        if is_oldest:
            for adapter, scale in zip(handles, self.scales.values(), strict=True):
                native.llama_set_adapter_lora(context, adapter, scale)
        elif count := len(self.scales):
            adapters = (pointer * count)(*handles)
            scales = (ctypes.c_float * count)(*self.scales.values())
            native.llama_set_adapters_lora(context, adapters, count, scales)
        if self.control_vector:
            values, *layers = self.control_vector
            count = len(values) // ctypes.sizeof(ctypes.c_float)
            apply = native.llama_apply_adapter_cvec if is_oldest else native.llama_set_adapter_cvec
            apply(context, (ctypes.c_float * count).from_buffer_copy(values), count, *layers)
        if self.is_causal is not None:
            native.llama_set_causal_attn(context, self.is_causal)


def _source_of(path: str | None) -> str:
    return digest(fingerprint(model_files(path)))


def _plain(number: Any) -> Any:
    return getattr(number, "value", number)


def _set_all(weights: Weights, adapters: Any, count: Any, scales: Any) -> None:
    addresses = ctypes.cast(adapters, ctypes.POINTER(ctypes.c_void_p))
    values = ctypes.cast(scales, ctypes.POINTER(ctypes.c_float))
    weights.scales = {addresses[index]: values[index] for index in range(_plain(count))}


def _set_one(weights: Weights, adapter: object, scale: Any) -> None:
    weights.scales[address_of(adapter)] = ctypes.c_float(_plain(scale)).value


def _remove_one(weights: Weights, adapter: object) -> None:
    weights.scales.pop(address_of(adapter), None)


def _remove_all(weights: Weights) -> None:
    weights.scales = {}


def _set_control_vector(weights: Weights, data: object, length: Any, *layers: object) -> None:
    weights.control_vector = None
    if address := address_of(data):
        values = ctypes.string_at(address, _plain(length) * ctypes.sizeof(ctypes.c_float))
        weights.control_vector = _ControlVector(values, *map(_plain, layers))


def _set_attention(weights: Weights, is_causal: Any) -> None:
    weights.is_causal = bool(_plain(is_causal))


def _note_change(
    change: Callable[..., None], call: Callable[..., Any], _: None, context: object, *arguments: Any
) -> Any:
    failure = call(context, *arguments)
    if not failure and (weights := _by_context.get(address_of(context))):
        change(weights, *arguments)
        weights.update_key()
    return failure


def _note_source(call: Callable[..., Any], _: None, model: object, path: Any) -> Any:
    if adapter := call(model, path):
        _sources[address_of(adapter)] = _source_of(_plain(path).decode(errors="surrogateescape"))
    return adapter


def _forget_source(call: Callable[..., None], _: None, adapter: object) -> None:
    _sources.pop(address_of(adapter), None)
    call(adapter)


def _watch(name: str, change: Callable[..., None], versions: str = "") -> Wrap:
    return Wrap((NATIVE / name).path, partial(_note_change, change), versions=versions)


# Later releases keep the oldest one's names as aliases, which call the new ones.
WEIGHT_WATCHERS = (
    Wrap((NATIVE / "llama_adapter_lora_init").path, _note_source),
    Wrap((NATIVE / "llama_adapter_lora_free").path, _forget_source),
    _watch("llama_set_adapters_lora", _set_all, _LATER),
    _watch("llama_set_adapter_cvec", _set_control_vector, _LATER),
    _watch("llama_set_adapter_lora", _set_one, _OLDEST),
    _watch("llama_rm_adapter_lora", _remove_one, _OLDEST),
    _watch("llama_clear_adapter_lora", _remove_all, _OLDEST),
    _watch("llama_apply_adapter_cvec", _set_control_vector, _OLDEST),
    _watch("llama_set_causal_attn", _set_attention),
)
