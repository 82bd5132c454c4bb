"""The sizes of a model's state in llama.cpp, from the keys of its GGUF file.

Where the keys leave open which layers have a kind of state, all are taken to have it. So a size is
exact for the architectures that are named here, and errs upward for others.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

# The bytes of one value in a KV cache, by the name of its type.
VALUE_BYTES = {
    "f32": 4,
    "f16": 2,
    "bf16": 2,
    "q8_0": 34 / 32,
    "q5_1": 24 / 32,
    "q5_0": 22 / 32,
    "q4_1": 20 / 32,
    "q4_0": 18 / 32,
    "iq4_nl": 18 / 32,
}

_RECURRENT_KEYS = ("ssm.", "shortconv.", "wkv.", "kda.")
# llama.cpp knows these facts of an architecture, so its files need not state them.
_ALWAYS_RECURRENT = ("minimax-01", "deepseek4")
_WINDOWS = {"llama4": 8192, "gemma2": 4096, "exaone-moe": 128}
_IGNORES_ITS_WINDOW = ("phi3",)
# One layer in so many has full attention.
_WINDOW_PERIODS = {
    "gemma2": 2,
    "gpt-oss": 2,
    "cohere2": 4,
    "exaone-moe": 4,
    "exaone4": 4,
    "llama4": 4,
    "olmo2": 4,
    "gemma3n": 5,
    "gemma3": 6,
    "plamo3": 8,
}
_RECURRENT_PERIODS = {"qwen3next": 4, "qwen35": 4, "qwen35moe": 4, "minimax-01": 8}
# A recurrent state is float32, whatever the type of the KV cache.
_FLOAT_BYTES = 4
# A saved state has a header, one for each layer's arrays, and a position for each row.
_HEADER_BYTES = 64
_LAYER_HEADER_BYTES = 24
_ROW_HEADER_BYTES = 24
_ROW_PADDING = 256
_MOST_LAYERS = 4096


@dataclass(frozen=True)
class Cache:
    """Says how a context keeps rows. `value_bytes` are those of a key's value and of a value's.

    Older builds save `spare_rows`: all that the window's cache holds, and not just the window.
    That cache has a window for each of `sequences` and a micro-batch, unless it is `full`.
    """

    value_bytes: tuple[float, float]
    micro_batch: int
    spare_rows: bool
    sequences: int = 1
    full: bool = False


class ModelState:
    """The state of the model that has these keys. One with no keys has none."""

    def __init__(self, keys: Mapping[str, Any]) -> None:
        self._architecture = str(keys.get("general.architecture", ""))
        own = f"{self._architecture}."
        self._keys = {key.removeprefix(own): keys[key] for key in keys if key.startswith(own)}
        blocks = min(self._number("block_count"), _MOST_LAYERS)
        self._layers = range(max(blocks - self._number("nextn_predict_layers"), 0))
        self._mtp_layers = range(len(self._layers), blocks)

    @property
    def trained_context(self) -> int:
        """The length of context that the model was trained for."""
        return self._number("context_length")

    @cached_property
    def is_recurrent(self) -> bool:
        """Return whether any of its layers has a recurrent state."""
        has_a_key = any(key.startswith(_RECURRENT_KEYS) for key in self._keys)
        return has_a_key or self._architecture.startswith(_ALWAYS_RECURRENT)

    @cached_property
    def window(self) -> int:
        """The tokens in its sliding window, or 0."""
        if self._architecture in _IGNORES_ITS_WINDOW:
            return 0
        return self._number("attention.sliding_window", _WINDOWS.get(self._architecture, 0))

    def checkpoint_bytes(self, cache: Cache, tokens: int) -> int:
        """Return the size of the state that cannot be trimmed, after that many tokens."""
        if not (self._recurrent_layers or self._sliding_layers):
            return 0
        one_layer = _FLOAT_BYTES * self._recurrent_values + _LAYER_HEADER_BYTES
        states = len(self._recurrent_layers) * one_layer
        rows = min(tokens, self._saved_rows(cache))
        return _HEADER_BYTES + states + self._bytes_of_rows(self._sliding_layers, cache, rows)

    def sequence_bytes(self, cache: Cache, tokens: int) -> int:
        """Return the size of a saved sequence: its rows of full attention, and a checkpoint."""
        # A model that leaves open which layers are recurrent may have attention in all of them.
        others = set(self._sliding_layers)
        if len(self._recurrent_layers) < len(self._layers):
            others.update(self._recurrent_layers)
        full = [layer for layer in self._layers if layer not in others]
        return self._bytes_of_rows(full, cache, tokens) + self.checkpoint_bytes(cache, tokens)

    def whole_bytes(self, cache: Cache, tokens: int) -> int:
        """Return the size of a KV cache with a row for each token in each layer."""
        return self._bytes_of_rows(list(self._layers), cache, tokens)

    def mtp_bytes(self, cache: Cache, tokens: int) -> int:
        """Return the size of such a KV cache for the layers that draft."""
        return self._bytes_of_rows(list(self._mtp_layers), cache, tokens)

    @cached_property
    def _recurrent_layers(self) -> list[int]:
        return [layer for layer in self._layers if self._is_recurrent(layer)]

    @cached_property
    def _sliding_layers(self) -> list[int]:
        return [layer for layer in self._layers if self._slides(layer)]

    def _saved_rows(self, cache: Cache) -> float:
        """Return the most rows of a sliding window that a checkpoint holds."""
        if not cache.spare_rows:
            return self.window
        if cache.full:
            return math.inf
        rows = self.window * cache.sequences + cache.micro_batch
        return math.ceil(rows / _ROW_PADDING) * _ROW_PADDING

    def _bytes_of_rows(self, layers: list[int], cache: Cache, rows: float) -> int:
        if not layers:
            return 0
        row = _ROW_HEADER_BYTES + sum(self._row_bytes(layer, cache) for layer in layers)
        return _HEADER_BYTES + len(layers) * _LAYER_HEADER_BYTES + math.ceil(rows * row)

    def _row_bytes(self, layer: int, cache: Cache) -> float:
        heads = self._of_layer("attention.head_count", layer)
        usual = self._number("embedding_length") // max(heads, 1)
        total = 0.0
        for name, value_bytes in zip(("key", "value"), cache.value_bytes, strict=True):
            width = self._number(f"attention.{name}_length", usual)
            if self._slides(layer):
                width = self._number(f"attention.{name}_length_swa", width)
            total += width * value_bytes
        return total * self._of_layer("attention.head_count_kv", layer, heads)

    def _slides(self, layer: int) -> bool:
        has_own_rows = layer < len(self._layers) - self._number("attention.shared_kv_layers")
        if not (self.window and has_own_rows):
            return False
        if self.is_recurrent:
            return True  # a layer with no attention has no heads, and so adds nothing
        pattern = "attention.sliding_window_pattern"
        if isinstance(self._keys.get(pattern), list):
            return bool(self._of_layer(pattern, layer, 1))
        period = self._number(pattern, _WINDOW_PERIODS.get(self._architecture, 0))
        return not period or (layer + 1) % period > 0

    def _is_recurrent(self, layer: int) -> bool:
        if not self.is_recurrent:
            return False
        if "attention.recurrent_layers" in self._keys:
            return bool(self._of_layer("attention.recurrent_layers", layer, 1))
        usual = _RECURRENT_PERIODS.get(self._architecture, 0)
        if period := self._number("full_attention_interval", usual):
            return (layer + 1) % period > 0
        heads = self._keys.get("attention.head_count_kv")
        if not (isinstance(heads, list) and 0 in heads):
            return True
        has_mlp = self._of_layer("feed_forward_length", layer)
        if has_mlp and self._architecture.startswith("nemotron_h"):  # such a layer has nothing else
            return False
        return not self._of_layer("attention.head_count_kv", layer)

    @cached_property
    def _recurrent_values(self) -> int:
        """The values of one layer: the inputs that its convolution looks back on, and its state."""
        width = self._number("embedding_length")
        heads = max(self._of_layer("attention.head_count", layer) for layer in self._layers)
        history = max(self._number("ssm.conv_kernel", 4) - 1, 0)
        if head := self._number("wkv.head_size"):
            return width * (self._number("token_shift_count", 2) + head)
        if kernel := self._number("shortconv.l_cache"):
            return width * (kernel - 1)
        if head := self._number("kda.head_dim"):
            return heads * head * (3 * history + head)
        if state := self._number("ssm.state_size"):
            inner = self._number("ssm.inner_size")
            return history * (inner + 2 * self._number("ssm.group_count") * state) + inner * state
        # Linear attention keeps a square for each head.
        head = self._number("attention.key_length", width // max(heads, 1))
        return heads * head * head

    def _number(self, key: str, default: int = 0) -> int:
        """Return a key's number, or the largest if it has one for each layer."""
        value = self._keys.get(key)
        if isinstance(value, list):
            value = max(value, default=None)
        return value if isinstance(value, int) and value >= 0 else default

    def _of_layer(self, key: str, layer: int, default: int = 0) -> int:
        """Return a layer's value of a key that has one number for all layers, or one for each."""
        values = self._keys.get(key)
        if not isinstance(values, list):
            return self._number(key, default)
        value = values[layer] if layer < len(values) else None
        return value if isinstance(value, int) and value >= 0 else default
