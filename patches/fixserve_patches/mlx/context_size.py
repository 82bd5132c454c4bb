"""Reads a model's context size from its config.json.

The loaded model will not do: where the file is silent, its class has a default that may be far off.
"""

import json
from pathlib import Path
from typing import Any

from fixserve_patches.mlx.model_names import folder_of

_TEXT_CONFIGS = ("text_config", "llm_config", "language_config")
_SIZES = ("max_position_embeddings", "n_positions", "max_sequence_length", "max_seq_len")
_STRETCHING = ("yarn", "linear", "dynamic")


def context_size(model: str) -> int | None:
    """None if the file does not say."""
    try:
        config = json.loads(Path(folder_of(model), "config.json").read_bytes())
        config = next((config[name] for name in _TEXT_CONFIGS if config.get(name)), config)
        sizes = (config.get(name) for name in _SIZES)
        size = next((size for size in sizes if type(size) is int and size > 0), None)
        return size and max(size, _stretched(config, size))
    except (OSError, ValueError, TypeError, AttributeError):
        return None


def _stretched(config: dict[str, Any], size: int) -> int:
    """Users add RoPE scaling for a longer context, and leave the size beside it as it was."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    is_counted = str(config.get("model_type")).startswith("gemma")  # its size has it already
    if is_counted or rope.get("rope_type", rope.get("type")) not in _STRETCHING:
        return size
    return int(rope.get("factor", 1) * rope.get("original_max_position_embeddings", size))
