"""Writes a random-weight Gemma 4 with a vision tower, and image files. Runs in mlx-vlm's Python."""

import json
import shutil
import zlib
from importlib import import_module
from pathlib import Path
from typing import Any

# Special tokens of SmolLM2's that stand in for Gemma's.
_IMAGE_TOKENS = {
    "boi_token": "<jupyter_start>",
    "image_token": "<jupyter_text>",
    "eoi_token": "<jupyter_code>",
}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{{ '<jupyter_text>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "head_dim": 32}
_POOLING = {"patch_size": 8, "pooling_kernel_size": 2}
# Their shapes give them 9, 8, 8 and 6 tokens.
IMAGES = {"square.png": (64, 64), "wide.jpg": (160, 80), "tall.png": (50, 100), "odd.png": (99, 70)}


def _config(ids: dict[str, int]) -> dict[str, Any]:
    text = {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "sliding_window": 32,
        "hidden_size_per_layer_input": 8,
        "vocab_size": len(ids),
        "vocab_size_per_layer_input": len(ids),
    }
    vision = {"num_hidden_layers": 1, "num_key_value_heads": 2, "position_embedding_size": 64}
    sizes = _SIZES | {"global_head_dim": 32}
    return {
        "model_type": "gemma4",
        "text_config": {"model_type": "gemma4_text", **sizes, **text},
        "vision_config": {
            "model_type": "gemma4_vision",
            "default_output_length": 9,
            **sizes,
            **vision,
            **_POOLING,
        },
        "vocab_size": len(ids),
        "audio_config": None,
        "eos_token_id": [2],
        **{f"{name}_id": ids[token] for name, token in _IMAGE_TOKENS.items()},
    }


def _weight(name: str, like: Any) -> Any:
    import mlx.core as mx

    if like.ndim < 2:
        return like
    scale = 0.1 if "embed_tokens" in name else like.shape[-1] ** -0.5
    return mx.random.normal(like.shape, key=mx.random.key(zlib.crc32(name.encode()))) * scale


def write_model(folder: str, tokenizer_folder: str) -> None:
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from PIL import Image

    target = Path(folder)
    source = Path(tokenizer_folder)
    shutil.copyfile(source / "tokenizer.json", target / "tokenizer.json")
    config = _config(json.loads((source / "tokenizer.json").read_bytes())["model"]["vocab"])
    tokenizer = json.loads((source / "tokenizer_config.json").read_bytes())
    tokenizer.pop("additional_special_tokens", None)
    files = {
        "config.json": config,
        "tokenizer_config.json": tokenizer
        | {"chat_template": _TEMPLATE, "extra_special_tokens": _IMAGE_TOKENS},
        "processor_config.json": {
            "processor_class": "Gemma4Processor",
            "image_processor": _POOLING | {"max_soft_tokens": 9},
        },
    }
    for name, content in files.items():
        (target / name).write_text(json.dumps(content))

    gemma = import_module("mlx_vlm.models.gemma4")
    settings = gemma.ModelConfig.from_dict(config)
    settings.text_config = gemma.TextConfig.from_dict(config["text_config"])
    settings.vision_config = gemma.VisionConfig.from_dict(config["vision_config"])
    weights = {
        name: _weight(name, like) for name, like in tree_flatten(gemma.Model(settings).parameters())
    }
    # They are stored under the names that Google's own files use.
    stored = {
        f"model.{name.replace('language_model.model.', 'language_model.')}": w
        for name, w in weights.items()
    }
    mx.save_safetensors(str(target / "model.safetensors"), stored)

    for number, (name, size) in enumerate(IMAGES.items()):
        pixels = mx.random.randint(0, 256, (48,), key=mx.random.key(number))
        Image.frombytes("RGB", (4, 4), bytes(map(int, pixels))).resize(size).save(target / name)
