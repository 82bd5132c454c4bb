"""Watches the low-level calls with which a program changes a context's cache or its weights.

llama.cpp cannot be asked for such changes afterwards.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

from fixserve import Wrap
from fixserve_patches.llama_cpp.adapter.context_state import NATIVE_OBJECTS
from fixserve_patches.llama_cpp.adapter.upstream import NATIVE, address_of, value_of
from fixserve_patches.llama_cpp.adapter.weights import ControlVector, Weights, adapter_identity

# Later releases keep the oldest one's names for weights as aliases, which call the new ones.
_OLDEST = "<0.3.17"
_LATER = ">=0.3.17"


def _note_replaced(call: Callable[..., Any], _: None, handle: object, *arguments: object) -> Any:
    """Note a call that replaces the whole cache."""
    if state := NATIVE_OBJECTS.contexts.get(address_of(handle)):
        state.contents.note_change_from(0)
    return call(handle, *arguments)


def _note_edited(
    call: Callable[..., Any], _: None, handle: object, sequence: Any, start: Any, *others: Any
) -> Any:
    """Note a call that trims or shifts a sequence from `start` on."""
    result = call(handle, sequence, start, *others)
    # A recurrent state refuses to be trimmed, and then stays as it was.
    if result is False or value_of(sequence) > 0:
        return result
    if state := NATIVE_OBJECTS.contexts.get(address_of(handle)):
        state.contents.note_change_from(max(value_of(start), 0))
    return result


def _note_adapter_loaded(call: Callable[..., Any], _: None, model: object, path: Any) -> Any:
    adapter = call(model, path)
    if adapter:
        identity = adapter_identity(value_of(path).decode(errors="surrogateescape"))
        NATIVE_OBJECTS.adapter_identities[address_of(adapter)] = identity
    return adapter


def _note_adapter_freed(call: Callable[..., None], _: None, adapter: object) -> None:
    NATIVE_OBJECTS.adapter_identities.pop(address_of(adapter), None)
    call(adapter)


def _note_weights_changed(
    change: Callable[..., None], call: Callable[..., Any], _: None, context: object, *arguments: Any
) -> Any:
    """Make a call, and if it succeeds, make the same `change` to the context's `Weights`."""
    failure = call(context, *arguments)
    state = NATIVE_OBJECTS.contexts.get(address_of(context))
    if state and not failure:
        change(state.weights, *arguments)
        state.weights.update_key()
    return failure


def _set_adapters(weights: Weights, adapters: Any, count: Any, scales: Any) -> None:
    addresses = ctypes.cast(adapters, ctypes.POINTER(ctypes.c_void_p))
    values = ctypes.cast(scales, ctypes.POINTER(ctypes.c_float))
    weights.scales = {addresses[index]: values[index] for index in range(value_of(count))}


def _set_adapter(weights: Weights, adapter: object, scale: Any) -> None:
    weights.scales[address_of(adapter)] = ctypes.c_float(value_of(scale)).value


def _remove_adapter(weights: Weights, adapter: object) -> None:
    weights.scales.pop(address_of(adapter), None)


def _remove_adapters(weights: Weights) -> None:
    weights.scales = {}


def _set_control_vector(weights: Weights, data: object, length: Any, *shape: object) -> None:
    weights.control_vector = None
    if address := address_of(data):
        values = ctypes.string_at(address, value_of(length) * ctypes.sizeof(ctypes.c_float))
        weights.control_vector = ControlVector(values, *map(value_of, shape))


def _set_attention(weights: Weights, is_causal: Any) -> None:
    weights.is_causal = bool(value_of(is_causal))


def _watch(name: str, wrapper: Callable[..., Any], versions: str = "") -> Wrap:
    return Wrap((NATIVE / name).path, wrapper, versions=versions)


def _watch_weights(name: str, change: Callable[..., None], versions: str = "") -> Wrap:
    return _watch(name, partial(_note_weights_changed, change), versions)


WATCHERS = (
    _watch("llama_memory_seq_rm", _note_edited),
    _watch("llama_memory_seq_add", _note_edited),
    _watch("llama_memory_seq_div", _note_edited),
    _watch("llama_kv_self_seq_rm", _note_edited, _OLDEST),
    _watch("llama_kv_self_seq_add", _note_edited, _OLDEST),
    _watch("llama_memory_clear", _note_replaced),
    _watch("llama_kv_self_clear", _note_replaced, _OLDEST),
    _watch("llama_state_set_data", _note_replaced),
    _watch("llama_state_load_file", _note_replaced),
    _watch("llama_state_seq_set_data", _note_replaced),
    _watch("llama_state_seq_load_file", _note_replaced),
    _watch("llama_state_seq_set_data_ext", _note_replaced, ">=0.3.23"),
    _watch("llama_set_state_data", _note_replaced, "<=0.3.23"),
    _watch("llama_load_session_file", _note_replaced, "<=0.3.23"),
    _watch("llama_adapter_lora_init", _note_adapter_loaded),
    _watch("llama_adapter_lora_free", _note_adapter_freed),
    _watch_weights("llama_set_adapters_lora", _set_adapters, _LATER),
    _watch_weights("llama_set_adapter_cvec", _set_control_vector, _LATER),
    _watch_weights("llama_set_adapter_lora", _set_adapter, _OLDEST),
    _watch_weights("llama_rm_adapter_lora", _remove_adapter, _OLDEST),
    _watch_weights("llama_clear_adapter_lora", _remove_adapters, _OLDEST),
    _watch_weights("llama_apply_adapter_cvec", _set_control_vector, _OLDEST),
    _watch_weights("llama_set_causal_attn", _set_attention),
)
