"""Reads a prompt's rows from the blocks that the server's own prompt cache has made of them."""

import copy
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from fixserve import temporarily
from fixserve_patches.mlx.adapter.core import Array, Cache, mx
from fixserve_patches.mlx_vlm.adapter.prefix_cache import layer_of

_TOKEN_AXIS = 2


class _Block(NamedTuple):
    """Each layer's keys and values for a few tokens."""

    keys: list[Array]
    values: list[Array]


class StoredBlocks(NamedTuple):
    """The rows of a prompt, in `blocks` of `size` tokens. The last may be shorter."""

    blocks: list[_Block]
    size: int

    def around(self, start: int, stop: int) -> tuple[Cache, int]:
        """Return layers that hold the tokens from `start` to `stop`, and where they begin."""
        first = start // self.size
        blocks = self.blocks[first : math.ceil(stop / self.size)]
        keys = zip(*(block.keys for block in blocks), strict=True)
        values = zip(*(block.values for block in blocks), strict=True)
        layers = [
            layer_of(_joined(layer_keys), _joined(layer_values))
            for layer_keys, layer_values in zip(keys, values, strict=True)
        ]
        return layers, first * self.size


def _joined(parts: Iterable[Array]) -> Array:
    return mx.concatenate(list(parts), _TOKEN_AXIS)


def stored_blocks(
    manager: Any, tokens: list[int], extra_hash: int, keys: list[Array], values: list[Array]
) -> StoredBlocks | None:
    """Return the blocks of these tokens, or None unless the cache has every whole block.

    The tokens after the last whole block are copied from the live `keys` and `values`.
    """
    # This search must not count as a client's hit.
    with temporarily(manager, "stats", copy.copy(manager.stats)):
        found, held = manager.lookup_prefix(tokens, extra_hash=extra_hash)
    blocks = [_Block(list(block.keys), list(block.values)) for block in found]
    manager.release(found)
    if len(tokens) - held >= manager.block_size:
        return None
    if held < len(tokens):
        rest = slice(held, len(tokens))
        last = _Block(
            keys=[mx.contiguous(rows[:, :, rest]) for rows in keys],
            values=[mx.contiguous(rows[:, :, rest]) for rows in values],
        )
        mx.eval(last.keys, last.values)
        blocks.append(last)
    return StoredBlocks(blocks, manager.block_size)
