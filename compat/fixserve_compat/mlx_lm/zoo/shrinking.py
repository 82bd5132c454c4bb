"""Makes a model config tiny, and its windows short enough for a brief chat to outgrow them."""

import re
from collections.abc import Callable, Iterator
from typing import Any

Config = dict[str, Any]
Rule = Callable[[str, Any], Any]

VOCABULARY = 128
_WINDOW = 32
_POSITIONS = 4096
_WIDTH = r"hidden_size|hidden_dim|d_model|n_embd|model_dim|block_dim|dim"
_HEAD_SIZE = r".*head_dim|kv_channels|head_size"
_HEADS = r"num_attention_heads|num_key_value_heads|num_(kv_)?heads|(kv_)?n_heads?"
_LAYERS = r"num_hidden_layers|num_layers|n_layers?|num_transformer_layers"


def _numbers(pattern: str, change: Callable[[int], int]) -> Rule:
    """Return a rule that changes each integer whose key matches `pattern`."""

    def rule(name: str, value: Any) -> Any:
        return change(value) if type(value) is int and re.fullmatch(pattern, name) else value

    return rule


def _at_most(pattern: str, limit: int) -> Rule:
    return _numbers(pattern, lambda value: min(value, limit))


def _halved(pattern: str, least: int) -> Rule:
    def halve(value: int) -> int:
        return value // 2 if value % 2 == 0 and value > least else value

    return _numbers(pattern, halve)


def _applied(rule: Rule, config: Config) -> Config:
    return {
        name: _applied(rule, value) if isinstance(value, dict) else rule(name, value)
        for name, value in config.items()
    }


def _both(*rules: Rule) -> Rule:
    def rule(name: str, value: Any) -> Any:
        for each in rules:
            value = each(name, value)
        return value

    return rule


def for_the_scenes(config: Config) -> Config:
    """Return the config with the test tokenizer's vocabulary, and room for the longest prompt."""
    rule = _both(
        _numbers(r"\w*vocab_size\w*|num_vocab", lambda size: VOCABULARY if size else 0),
        _numbers(r"\w+_token_id", lambda token: token if token < VOCABULARY else 0),
        _numbers(r"max_position_embeddings|n_positions|n_ctx", lambda size: max(size, _POSITIONS)),
        _at_most(r"\w*window\w*|attention_chunk_size|index_topk", _WINDOW),
        _at_most(r"\w+_topk_blocks|(index|sparse)_block_size", 4),
    )
    return _applied(rule, config)


def _steps() -> Iterator[Rule]:
    yield _at_most(r"\w*(intermediate|ffn_hidden|ff)_(size|dim)\w*|n_inner", 64)
    yield _at_most(r"(share_expert|block_ff)_dim|block_multiple_of", 64)
    # Metal's kernels for recurrent layers take multiples of 32.
    yield _at_most(r"\w*(lora_rank|d_state|state_size|hidden_size_per_layer_input)", 32)
    yield _at_most(r"\w*expand", 2)
    for _ in range(7):
        yield _both(_halved(_WIDTH, 64), _halved(_HEADS, 4))
        yield _both(_halved(_WIDTH, 64), _halved(_HEAD_SIZE, 32))
        yield _halved(_WIDTH, 64)
        yield _halved(_HEAD_SIZE, 32)
        yield _halved(_HEADS, 4)
        yield _halved(_LAYERS, 4)
        yield _halved(r"(n|num)_(routed_|local_)?experts", 8)


def shrunk(config: Config, is_valid: Callable[[Config], bool]) -> Config:
    """Return the config after each step of shrinking that leaves it valid.

    Sizes depend on each other in ways that only the model knows, so each step is tried.
    """
    for step in _steps():
        smaller = _applied(step, config)
        if smaller != config and is_valid(smaller):
            config = smaller
    return config
