"""Cases with the blocks of the server's own prompt cache."""

from importlib import import_module
from unittest import mock

from fixserve_compat import Case, Check, Evidence, Lab

_LAYERS = 36
_BLOCKS = 4
_BLOCK_TOKENS = 16
# Each layer has keys and values, with one float32 for a token.
_BLOCK_BYTES = _LAYERS * 2 * _BLOCK_TOKENS * 4


def count_bytes() -> dict[str, list[int]]:
    """Fill a cache, overwrite it with wider rows, and clear it. Ask for its bytes after each."""
    import mlx.core as mx

    storage = import_module("mlx_vlm.apc_storage")
    manager = import_module("mlx_vlm.apc").APCManager(_BLOCKS, _BLOCK_TOKENS)
    found: dict[str, list[int]] = {"bytes": [], "arrays measured": []}

    def ask() -> None:
        with mock.patch.object(storage, "_array_bytes", wraps=storage._array_bytes) as measure:
            found["bytes"].append(manager.resident_bytes())
        found["arrays measured"].append(measure.call_count)

    for token, blocks, width in ((1, 3, 1), (2, _BLOCKS, 2)):
        count = blocks * _BLOCK_TOKENS
        layers = [mx.zeros((1, 1, count, width))] * _LAYERS
        manager.release(manager.store_kv_blocks([token] * count, layers, layers))
        ask()
    manager.clear()
    ask()
    return found


def bytes_of_the_prompt_cache(lab: Lab) -> Evidence:
    """The cache knows its bytes without a look at each layer of each block."""
    found = lab.call(count_bytes)
    right = [3 * _BLOCK_BYTES, _BLOCKS * 2 * _BLOCK_BYTES, 0]
    yield Check.equal("the bytes are right", found["bytes"], right)
    yield Check.equal("no array is measured again", found["arrays measured"], [0, 0, 0])


CASES = [Case("mlx-vlm.block-bytes", bytes_of_the_prompt_cache, versions=">=0.6.7")]
