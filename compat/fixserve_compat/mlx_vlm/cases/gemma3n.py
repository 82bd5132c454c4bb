"""Compares Gemma 3n's language model with that of the newest mlx-lm, on the same weights."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.mlx_lm.architectures import VARIABLES, tiny_architecture
from fixserve_compat.mlx_lm.inside.driver import load, some_characters
from fixserve_compat.mlx_lm.models import newest_mlx_lm


def _last_logits(model: Any) -> list[float]:
    """Read a prompt in one step and a few tokens one by one. Return the logits after each step."""
    import mlx.core as mx

    cache = model.make_cache()
    tokens = some_characters(24)
    found: list[float] = []
    for step in (tokens[:20], *([token] for token in tokens[20:])):
        output = model(mx.array([step]), cache=cache)
        found += getattr(output, "logits", output)[0, -1].tolist()
    return found


def logits_of_mlx_lm(folder: str) -> list[float]:
    return _last_logits(load(folder))


def logits_of_mlx_vlm(folder: str) -> list[float]:
    import mlx.core as mx

    gemma = import_module("mlx_vlm.models.gemma3n")
    config = json.loads(Path(folder, "config.json").read_text())["text_config"]
    config["intermediate_size"] = [config["intermediate_size"]] * config["num_hidden_layers"]
    model = gemma.LanguageModel(gemma.TextConfig.from_dict(config))
    weights: Any = mx.load(f"{folder}/model.safetensors")
    model.load_weights([(name.replace(".language_model", ""), w) for name, w in weights.items()])
    return _last_logits(model)


def gemma3n_as_on_mlx_lm(lab: Lab) -> Evidence:
    """Gemma 3n's last layers read the keys of earlier ones, which have moved on by a step."""
    with newest_mlx_lm() as reference:
        folder = tiny_architecture(reference, "gemma3n").path
        right = reference.call(logits_of_mlx_lm, folder, variables=VARIABLES)
    found = lab.call(logits_of_mlx_vlm, folder, variables=VARIABLES)
    gap = max(abs(ours - theirs) for ours, theirs in zip(found, right, strict=True))
    yield Check("the logits are mlx-lm's", gap < 1e-3, f"a gap of {gap}")


CASES = [Case("mlx-vlm.gemma3n-positions", gemma3n_as_on_mlx_lm)]
