"""Writes a tiny random-weight model of each vision family. Runs in mlx-vlm's Python."""

import copy
import json
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from fixserve_compat.mlx_lm.zoo.characters import write_tokenizer
from fixserve_compat.mlx_lm.zoo.random_models import layout_of, uneven
from fixserve_compat.mlx_lm.zoo.shrinking import VOCABULARY

Settings = dict[str, Any]


@dataclass(frozen=True)
class Family:
    """The settings from which one family's tiny model is written.

    `tokens` has the config's key for each special token, and `image` is what a template writes.
    `tokenizer`, `processor` and `pixels` go into the three files of settings beside the config.
    """

    config: Settings
    tokens: dict[str, str]
    image: str
    pixels: Settings
    processor: Settings
    tokenizer: Settings


_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "vocab_size": VOCABULARY,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000.0,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
_SIGLIP = {
    "model_type": "siglip_vision_model",
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 8,
    "image_size": 32,
}
_SQUARE = {"image_processor_type": "SiglipImageProcessor", "size": {"height": 32, "width": 32}}
_MROPE = {"type": "mrope", "mrope_section": [6, 5, 5]}
_DELTA_NET = {
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_conv_kernel_dim": 4,
    "full_attention_interval": 2,
    "rope_parameters": {
        "type": "default",
        "mrope_section": [4, 2, 2],
        "rope_theta": 1000.0,
        "partial_rotary_factor": 0.5,
    },
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}


def _qwen(name: str, text: Settings, **vision: Any) -> Family:
    sizes = {"depth": 3, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 64}
    language = {"model_type": name, **_TEXT, "rope_scaling": _MROPE, **text}
    tower = {"model_type": name, **sizes, "num_heads": 2, "patch_size": 8, **vision}
    return Family(
        language | {"text_config": language, "vision_config": tower},
        {
            "vision_start_token_id": "<|vision_start|>",
            "vision_end_token_id": "<|vision_end|>",
            "image_token_id": "<|image_pad|>",
            "video_token_id": "<|video_pad|>",
        },
        "<|vision_start|><|image_pad|><|vision_end|>",
        {"patch_size": 8, "merge_size": 2, "min_pixels": 32 * 32, "max_pixels": 64 * 64},
        {},
        {},
    )


def _family(name: str, text: Settings, vision: Settings, **extra: Any) -> Settings:
    parts = {"text_config": _TEXT | text, "vision_config": _SIGLIP | vision}
    return {"model_type": name, "vocab_size": VOCABULARY, **parts, **extra}


_DEEPSTACK = {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
_GEMMA = {"boi_token": "<start_of_image>", "image_token": "<soft>", "eoi_token": "<end_of_image>"}
_LFM = {
    "image_start_token": "<|image_start|>",
    "image_end_token": "<|image_end|>",
    "image_thumbnail": "<|img_thumbnail|>",
}
VISION = {
    "qwen2_vl": _qwen("qwen2_vl", {}, embed_dim=32, hidden_size=64),
    "qwen2_5_vl": _qwen("qwen2_5_vl", {}, window_size=32, fullatt_block_indexes=[1]),
    "qwen3_vl": _qwen("qwen3_vl", {}, **_DEEPSTACK),
    "qwen3_vl_moe": _qwen("qwen3_vl_moe", _EXPERTS, **_DEEPSTACK),
    "qwen3_5": _qwen("qwen3_5", _DELTA_NET, num_position_embeddings=16),
    "gemma3": Family(
        _family(
            "gemma3",
            {
                "model_type": "gemma3_text",
                "query_pre_attn_scalar": 32,
                "sliding_window": 32,
                "sliding_window_pattern": 2,
                "mm_tokens_per_image": 4,
            },
            {},
            hidden_size=64,
        ),
        {"image_token_index": _GEMMA["image_token"], **_GEMMA},
        _GEMMA["boi_token"],
        _SQUARE,
        {"image_seq_length": 4},
        {"extra_special_tokens": _GEMMA},
    ),
    "lfm2_vl": Family(
        _family(
            "lfm2_vl",
            {
                "model_type": "lfm2",
                "layer_types": ["conv", "full_attention"] * 2,
                "block_dim": 64,
                "block_ff_dim": 64,
                "block_multiple_of": 32,
                "num_heads": 2,
            },
            {"model_type": "siglip2_vision_model", "patch_size": 16, "num_patches": 16},
            projector_hidden_size=32,
        ),
        {"image_token_id": "<image>", **{token: token for token in _LFM.values()}},
        "<image>",
        {"min_image_tokens": 2, "max_image_tokens": 8, "max_num_patches": 32},
        {},
        {"extra_special_tokens": _LFM | {"image_token": "<image>"}},
    ),
}
# A text model that cannot be batched here.
_BAILING = {
    "model_type": "bailing_moe_linear",
    **_TEXT,
    **_EXPERTS,
    "num_key_value_heads": 2,
    "norm_topk_prob": True,
    "num_shared_experts": 1,
    "first_k_dense_replace": 0,
    "layer_group_size": 2,
    "group_norm_size": 1,
}
FAMILIES = VISION | {"bailing_moe_linear": Family(_BAILING, {}, "", {}, {}, {})}


def _template(image: str) -> str:
    """Return a chat template in which, as in the text models', a chat begins with its own text."""
    return (
        "{% for message in messages %}"
        "{% if not loop.first %}<|im_start|>{{ message.role }}\n{% endif %}"
        "{% if message.content is string %}{{ message.content }}{% else %}"
        "{% for part in message.content %}"
        f"{{{{ '{image}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def write_model(folder: str, name: str) -> None:
    import mlx.core as mx
    from mlx.utils import tree_flatten, tree_map

    family = FAMILIES[name]
    target = Path(folder)
    utils = import_module("mlx_vlm.utils")
    special = list(dict.fromkeys(family.tokens.values()))
    settings = {"chat_template": _template(family.image), **family.tokenizer}
    ids = write_tokenizer(target, special, **settings)
    config = {
        **family.config,
        **{key: ids[token] for key, token in family.tokens.items() if key != token},
        "eos_token_id": [VOCABULARY],
        "configuration_files": ["config.0.json"],
    }
    files = {
        "config.json": config,
        "config.0.json": {},
        "preprocessor_config.json": family.pixels,
        "processor_config.json": family.processor,
    }
    for file, content in files.items():
        (target / file).write_text(json.dumps(content))

    mx.random.seed(0)
    module = import_module(f"mlx_vlm.models.{name}")
    given = copy.deepcopy(config)
    parts = ["text", "vision"]
    model = module.Model(
        utils.update_module_configs(module.ModelConfig.from_dict(given), module, given, parts)
    )
    weights = dict(tree_flatten(tree_map(uneven, model.parameters())))
    mx.save_safetensors(str(target / "model.safetensors"), weights, {"format": "mlx"})


def layout(folder: str) -> str:
    model = import_module("mlx_vlm").load(folder)[0].language_model
    return layout_of(import_module("mlx_vlm.models.cache").make_prompt_cache(model))
