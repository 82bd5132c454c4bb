"""Chooses the sampling of a request that gives none, and shows that choice in the status."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from fixserve.records import Default, set_sampling

# These are the parameters that a model may recommend, each with its lowest and highest value.
_RANGES = {
    "temperature": (0, 100),
    "top_p": (1e-4, 1),
    "top_k": (0, 2**31),
    "min_p": (0, 1),
    "repetition_penalty": (1e-2, 100),
}
_GGUF_KEYS = {
    "temperature": "general.sampling.temp",
    "top_p": "general.sampling.top_p",
    "top_k": "general.sampling.top_k",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
Values = Mapping[str, float]


def in_generation_config(config: Mapping[str, Any]) -> Values:
    """Return what a generation_config.json recommends."""
    values = _usable(config)
    return {**values, "temperature": 0.0} if config.get("do_sample") is False else values


def in_gguf(keys: Mapping[str, Any]) -> Values:
    """Return what a GGUF's keys recommend. Their values may be texts."""
    return _usable({name: keys.get(key) for name, key in _GGUF_KEYS.items()})


def _usable(given: Mapping[str, Any]) -> Values:
    """Return the values that are numbers within their ranges."""
    values: dict[str, float] = {}
    for name, (lowest, highest) in _RANGES.items():
        value = math.nan
        with suppress(TypeError, ValueError):
            value = round(float(given.get(name)), 6)  # type: ignore[arg-type]
        if lowest <= value <= highest:
            values[name] = int(value) if name == "top_k" else value
    return values


def choose_defaults(of_server: Values, flagged: Collection[str], recommended: Values) -> Values:
    """Return the model's values that apply, and show all that is in use.

    `of_server` are the server's own, of which the user has set those that are `flagged`.
    """
    applying = {name: value for name, value in recommended.items() if name not in flagged}
    shown = {
        name: Default(value, "flag" if name in flagged else "server")
        for name, value in of_server.items()
    }
    shown |= {name: Default(value, "model") for name, value in applying.items()}
    set_sampling(shown)
    return applying
