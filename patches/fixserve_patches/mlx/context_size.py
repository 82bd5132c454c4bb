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
    """Return the context size of a model's folder or repository, or None if it gives none."""
    try:
        config = _text_config(json.loads(Path(folder_of(model), "config.json").read_bytes()))
        for name in _SIZES:
            size = config.get(name)
            if type(size) is int and size > 0:
                return max(size, _stretched(config, size))
    except (OSError, ValueError, TypeError, AttributeError):
        pass
    return None


def _text_config(config: dict[str, Any]) -> Any:
    """Return the part of a config that describes the language model."""
    return next((config[name] for name in _TEXT_CONFIGS if config.get(name)), config)


def _stretched(config: dict[str, Any], size: int) -> int:
    """Return the size with RoPE scaling, which users add without changing the size beside it."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    size_includes_it = str(config.get("model_type")).startswith("gemma")
    if size_includes_it or rope.get("rope_type", rope.get("type")) not in _STRETCHING:
        return size
    return int(rope.get("factor", 1) * rope.get("original_max_position_embeddings", size))
