"""A script that writes tiny models for embeddings: tiny_embedding.py FOLDER.

"encoder" is a BERT with 1,024 positions. "mean-pooled" and "last-pooled" are Llamas.
"""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

ENCODER_POSITIONS = 1024
_WIDTH = 64
_HIDDEN = 128
_LAYERS = 2

Shapes = dict[str, tuple[int, ...]]


def _write(writer: Any, tiny: Any, shapes: Shapes) -> None:
    for name, shape in shapes.items():
        weight = tiny.random_weight(name, shape)
        if name.endswith(".bias"):
            writer.add_tensor(name, 0 * weight)
        else:
            writer.add_tensor(f"{name}.weight", weight)
    tiny.finish(writer)


def write_encoder(path: Path, tiny: Any) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, "bert")
    writer.add_context_length(ENCODER_POSITIONS)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_HIDDEN)
    writer.add_block_count(_LAYERS)
    writer.add_head_count(2)
    writer.add_layer_norm_eps(1e-12)
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_token_type_count(1)
    vocabulary = tiny.add_tokenizer(writer)
    shapes: Shapes = {
        "token_embd": (len(vocabulary), _WIDTH),
        "position_embd": (ENCODER_POSITIONS, _WIDTH),
    }
    norms = ["token_embd_norm"]
    for index in range(_LAYERS):
        for part in ("q", "k", "v", "output"):
            shapes[f"blk.{index}.attn_{part}"] = (_WIDTH, _WIDTH)
        shapes[f"blk.{index}.ffn_up"] = (_HIDDEN, _WIDTH)
        shapes[f"blk.{index}.ffn_down"] = (_WIDTH, _HIDDEN)
        for part in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down"):
            shapes[f"blk.{index}.{part}.bias"] = shapes[f"blk.{index}.{part}"][:1]
        norms += [f"blk.{index}.attn_output_norm", f"blk.{index}.layer_output_norm"]
    for norm in norms:
        shapes[norm] = (_WIDTH,)
        shapes[f"{norm}.bias"] = (_WIDTH,)
    _write(writer, tiny, shapes)


def write_decoder(path: Path, tiny: Any, pooling: str) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    tiny.describe(writer, "llama", _LAYERS)
    writer.add_pooling_type(gguf.PoolingType[pooling.upper()])
    vocabulary = tiny.add_tokenizer(writer)
    shapes: Shapes = {"token_embd": (len(vocabulary), _WIDTH), "output_norm": (_WIDTH,)}
    for index in range(_LAYERS):
        shapes.update(tiny.in_block(index, tiny.layer_shapes("llama", index)))
    _write(writer, tiny, shapes)


if __name__ == "__main__":
    write_encoder(Path(sys.argv[1], "encoder.gguf"), import_module("tiny"))
    for kind in ("mean", "last"):
        write_decoder(Path(sys.argv[1], f"{kind}-pooled.gguf"), import_module("tiny"), kind)
