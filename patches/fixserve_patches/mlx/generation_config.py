"""Reads the sampling that a model recommends."""

import json
from pathlib import Path

from fixserve_patches.mlx.model_names import folder_of
from fixserve_patches.shared.sampling_defaults import Values, in_generation_config


def recommended_for(model: str, vocabulary_size: int | None) -> Values:
    """Return the values in a folder's or a repository's generation_config.json, if it has one."""
    try:
        config = json.loads(Path(folder_of(model), "generation_config.json").read_bytes())
    except (OSError, ValueError):  # the servers pass over such a file too
        return {}
    values = in_generation_config(config) if isinstance(config, dict) else {}
    takes_all_tokens = vocabulary_size and values.get("top_k", 0) >= vocabulary_size
    return {**values, "top_k": 0} if takes_all_tokens else values
