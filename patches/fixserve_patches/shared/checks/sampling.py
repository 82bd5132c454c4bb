"""Checks the parameters that choose a token."""

import math
from contextlib import suppress
from typing import Any

from fixserve import Request, RequestError, ServerFacts
from fixserve_patches.shared.checks.fields import Fields, is_number

# Below this, 1 / temperature overflows half precision, and a top_p can leave no token at all.
_GREEDY_BELOW = 1e-4
# Enough to force a token, and still finite in half precision.
_LARGEST_BIAS = 3e4


def check_sampling(request: Request, facts: ServerFacts) -> dict[str, Any]:
    fields = Fields(request.body)
    temperature = fields.number("temperature", 0, 1e30)
    if temperature is not None and temperature < _GREEDY_BELOW:
        temperature = 0.0
        fields.body["temperature"] = temperature
    top_k = fields.integer("top_k", 0, 2**63, minus_one="no limit")
    if top_k is not None and not 0 <= top_k < (facts.vocabulary_size or math.inf):
        fields.body["top_k"] = 0
    top_p = fields.number("top_p", 0, 1)
    if top_p is not None and 0 < top_p < _GREEDY_BELOW:
        fields.body.update(top_p=1.0, top_k=1)
    fields.number("min_p", 0, 1)
    _check_xtc(fields, is_greedy=temperature == 0)
    if fields.integer("seed", 0, 2**64 - 1, minus_one="a random seed") == -1:
        fields.drop("seed")
    _check_logit_bias(fields, facts.vocabulary_size or 2**31)
    return fields.body


def _check_xtc(fields: Fields, *, is_greedy: bool) -> None:
    """Refuse a threshold over 0.5 only where XTC would run. Otherwise drop both of its fields."""
    probability = fields.number("xtc_probability", 0, 1)
    if probability and not is_greedy:
        fields.number("xtc_threshold", 0, 0.5)
        return
    threshold = fields.number("xtc_threshold", 0, 1)
    if threshold is not None and threshold > 0.5:
        fields.drop("xtc_probability", "xtc_threshold")


def _check_logit_bias(fields: Fields, vocabulary_size: int) -> None:
    if fields.get("logit_bias") == []:
        fields.drop("logit_bias")
    biases = fields.typed("logit_bias", dict, 'an object such as {"15339": -100}')
    if biases:
        fields.body["logit_bias"] = {
            str(_token_id(key, vocabulary_size)): _bias(value) for key, value in biases.items()
        }


def _token_id(key: str, vocabulary_size: int) -> int:
    with suppress(ValueError):
        if 0 <= int(key) < vocabulary_size:
            return int(key)
    message = f"The keys of logit_bias must be token ids from 0 to {vocabulary_size - 1}."
    raise RequestError("logit_bias", message)


def _bias(value: Any) -> float:
    if value is False:  # llama.cpp's way to ban a token
        return -math.inf
    try:
        bias = float(value) if is_number(value) or isinstance(value, str) else math.nan
    except (ValueError, OverflowError):
        bias = math.nan
    if math.isnan(bias):
        message = "The values of logit_bias must be numbers, usually from -100 to 100."
        raise RequestError("logit_bias", message)
    return min(bias, _LARGEST_BIAS)
