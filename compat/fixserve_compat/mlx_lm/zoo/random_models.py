"""Writes a tiny model with random weights from an architecture's config."""

import copy
import dataclasses
import json
from importlib import import_module
from pathlib import Path
from typing import Any

from fixserve_compat.mlx_lm.zoo.characters import write_tokenizer
from fixserve_compat.mlx_lm.zoo.shrinking import VOCABULARY, Config, for_the_scenes, shrunk

_MOST_PARAMETERS = 8_000_000
_EMPTY_CONFIG = "config.0.json"
# The least that an earlier token must move a log-probability, or a damaged cache would not show.
_LEAST_EFFECT = 0.005


def _model(config: Config) -> Any:
    module = import_module(f"mlx_lm.models.{config['model_type']}")
    return module.Model(module.ModelArgs.from_dict(copy.deepcopy(config)))


def _new_cache(model: Any) -> list[Any]:
    cache: list[Any] = import_module("mlx_lm.models.cache").make_prompt_cache(model)
    return cache


def layout_of(cache: Any) -> str:
    """Return the kinds of cache in a model's layers, such as `Arrays + KV`."""

    def name(layer: Any) -> str:
        if hasattr(layer, "caches"):
            return f"({', '.join(map(name, layer.caches))})"
        return type(layer).__name__.removesuffix("Cache")

    return " + ".join(sorted(set(map(name, cache))))


def _checked_layout(config: Config) -> str:
    """Return a config's layout of caches, or raise if its model cannot run.

    MLX is lazy, so this checks every shape and computes nothing.
    """
    import mlx.core as mx

    model = _model(config)
    cache = _new_cache(model)
    for length in (3, 1):
        logits = model(mx.zeros((1, length), mx.int32), cache=cache)
    if logits.shape != (1, 1, VOCABULARY):
        raise ValueError(f"its logits have the shape {logits.shape}")
    return layout_of(cache)


def tiny_configs(architecture: str, configs: list[Config]) -> dict[str, Config]:
    """Return the first config that runs, shrunk, for each layout of an architecture's caches."""
    fields = dataclasses.fields(import_module(f"mlx_lm.models.{architecture}").ModelArgs)
    defaults = {field.name: field.default for field in fields if type(field.default) is int}
    chosen: dict[str, Config] = {}
    errors: list[Exception] = []
    for given in configs:
        config = for_the_scenes(defaults | given | {"model_type": architecture})
        try:
            chosen.setdefault(_checked_layout(config), config)
        except Exception as error:
            errors.append(error)
    if not chosen:
        raise errors[0]
    return {layout: _smallest(config, layout) for layout, config in chosen.items()}


def _smallest(config: Config, layout: str) -> Config:
    def keeps_its_layout(smaller: Config) -> bool:
        try:
            return _checked_layout(smaller) == layout
        except Exception:
            return False

    return shrunk(config, keeps_its_layout)


def uneven(weight: Any) -> Any:
    """Add noise to a constant weight, which could hide the state that passes through it."""
    import mlx.core as mx

    if mx.issubdtype(weight.dtype, mx.floating) and weight.size and weight.min() == weight.max():
        return weight + (0.2 * mx.random.normal(weight.shape)).astype(weight.dtype)
    return weight


def write_model(folder: str, config: Config, bits: int | None = None) -> None:
    """Write a model in float32, or with `bits` as published ones are: quantised, in bfloat16."""
    import mlx.core as mx
    from mlx.utils import tree_flatten, tree_map

    mx.random.seed(0)
    model = _model(config)
    target = Path(folder)
    size = sum(weight.size for _, weight in tree_flatten(model.parameters()))
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it has {size:,} parameters at its smallest")
    for name, ids in tree_flatten(dict(model)):
        # It would write past the end of its logits.
        if "token" in name and getattr(ids, "dtype", None) == mx.int32 and ids.max() >= VOCABULARY:
            raise ValueError("its code has the token ids of its real vocabulary")
    model.update(tree_map(uneven, model.parameters()))
    model.set_dtype(mx.bfloat16 if bits else mx.float32)
    # transformers is stricter about a config than mlx-lm, so it is pointed to an empty one.
    config = config | {"eos_token_id": VOCABULARY, "configuration_files": [_EMPTY_CONFIG]}
    (target / _EMPTY_CONFIG).write_text("{}")
    if bits:
        model, config = import_module("mlx_lm.utils").quantize_model(model, config, 32, bits)
    mx.save_safetensors(str(target / "model.safetensors"), dict(tree_flatten(model.parameters())))
    (target / "config.json").write_text(json.dumps(config))
    write_tokenizer(target)
    _check_that_context_counts(import_module("mlx_lm").load(folder)[0])


def _check_that_context_counts(model: Any) -> None:
    import mlx.core as mx

    def last_logits(start: int) -> Any:
        tokens = [*range(start, start + 8), 20, 21]
        return model(mx.array([tokens]), cache=_new_cache(model))[0, -1]

    effect = mx.abs(last_logits(30) - last_logits(60)).max().item().real
    if not effect > _LEAST_EFFECT:  # NaN fails too.
        raise ValueError(f"earlier tokens move its logits by only {effect:.1g}")
