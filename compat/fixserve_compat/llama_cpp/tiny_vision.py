"""A script that writes a tiny Qwen3.5 with its MTP layer, and a projector: tiny_vision.py FOLDER.

The projector fits any of the tiny models. It gives a token for each 32 by 32 pixels.
"""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

_WIDTH = 64
_LAYERS = 4
_VISION_WIDTH = 32
_PATCH = 16
_SIDE = 8


def write_model(path: Path, tiny: Any) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, "qwen35")
    tiny.describe(writer, "qwen35", _LAYERS + 1)
    writer.add_uint32("qwen35.nextn_predict_layers", 1)
    table = (len(tiny.add_tokenizer(writer)), _WIDTH)
    shapes = {"token_embd": table, "output_norm": (_WIDTH,), "output": table}
    for index in range(_LAYERS):
        shapes.update(tiny.in_block(index, tiny.layer_shapes("qwen35", index)))
    mtp_layer = {
        **tiny.layer_shapes("qwen35", 1),  # It has attention, as the odd layers do.
        "nextn.eh_proj": (_WIDTH, 2 * _WIDTH),
        "nextn.enorm": (_WIDTH,),
        "nextn.hnorm": (_WIDTH,),
    }
    shapes.update(tiny.in_block(_LAYERS, mtp_layer))
    for name, shape in shapes.items():
        suffix = "" if name.endswith(("ssm_a", ".bias")) else ".weight"
        writer.add_tensor(name + suffix, tiny.random_weight(name, shape))
    tiny.finish(writer)


def write_projector(path: Path, tiny: Any) -> None:
    import gguf

    width = _VISION_WIDTH
    merged = 4 * _VISION_WIDTH
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    writer.add_string("clip.projector_type", "qwen3vl_merger")
    sizes = {
        "image_size": _PATCH * _SIDE,
        "patch_size": _PATCH,
        "spatial_merge_size": 2,
        "embedding_length": width,
        "feed_forward_length": 2 * width,
        "block_count": 1,
        "projection_dim": _WIDTH,
        "attention.head_count": 2,
    }
    for name, size in sizes.items():
        writer.add_uint32(f"clip.vision.{name}", size)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for name in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{name}", [0.5] * 3)
    kernel = (width, 3, _PATCH, _PATCH)
    shapes: dict[str, tuple[int, ...]] = {
        "v.patch_embd": kernel,
        "v.post_ln": (width,),
        "v.blk.0.attn_qkv": (3 * width, width),
        "v.blk.0.attn_out": (width, width),
        "v.blk.0.ffn_up": (2 * width, width),
        "v.blk.0.ffn_down": (width, 2 * width),
        "v.blk.0.ln1": (width,),
        "v.blk.0.ln2": (width,),
        "mm.0": (merged, merged),
        "mm.2": (_WIDTH, merged),
    }
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", tiny.random_weight(name, shape))
        writer.add_tensor(f"{name}.bias", 0 * tiny.random_weight(name, shape[:1]))
    for name, shape in (
        ("patch_embd.weight.1", kernel),
        ("position_embd.weight", (_SIDE**2, width)),
    ):
        writer.add_tensor(f"v.{name}", tiny.random_weight(name, shape))
    tiny.finish(writer)


if __name__ == "__main__":
    write_model(Path(sys.argv[1], "mtp.gguf"), import_module("tiny"))
    write_projector(Path(sys.argv[1], "mmproj.gguf"), import_module("tiny"))
