"""Builds popular models at their full size and 4 bits. MLX is lazy, so they take no memory."""

from importlib import import_module
from typing import Any, NamedTuple

_GIB = 2**30


class Mac(NamedTuple):
    """A Mac's memory, and the working set that Metal recommends for it, in bytes."""

    memory: int
    working_set: int

    @property
    def mlx_limit(self) -> int:
        """Return the limit that MLX's allocator for Metal starts with."""
        return int(min(1.5 * self.working_set, 0.95 * self.memory))


# Where a size of memory has two working sets, newer versions of macOS give the larger.
MACS = [
    Mac(16 * _GIB, 11_453_251_584),
    Mac(16 * _GIB, 12_713_115_648),
    Mac(24 * _GIB, 17_179_885_568),
    Mac(24 * _GIB, 19_069_665_280),
    Mac(32 * _GIB, 22_906_503_168),
    Mac(32 * _GIB, 26_800_603_136),
    Mac(48 * _GIB, 38_654_705_664),
    Mac(64 * _GIB, 51_539_607_552),
    Mac(128 * _GIB, 103_079_215_104),
]


class RealModel(NamedTuple):
    """A model's own context, and the part of its config.json that decides its sizes."""

    context: int
    config: dict[str, Any]


def _qwen(model_type: str, layers: int, heads: tuple[int, int, int], **sizes: int) -> RealModel:
    """Describe a Qwen3.5. `heads` are those for queries, keys, and a recurrent layer's values."""
    text: dict[str, Any] = {
        "model_type": f"{model_type}_text",
        "num_hidden_layers": layers,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "linear_num_value_heads": heads[2],
        "linear_num_key_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "head_dim": 256,
        "full_attention_interval": 4,
        "vocab_size": 248_320,
        "tie_word_embeddings": False,
    }
    return RealModel(262_144, {"model_type": model_type, "text_config": text | sizes})


def _gemma(layers: int, heads: tuple[int, int, int], **sizes: int) -> RealModel:
    """Describe a Gemma 4. `heads` are those for queries, and for sliding and full layers' keys."""
    config: dict[str, Any] = {
        "model_type": "gemma4_text",
        "num_hidden_layers": layers,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "num_global_key_value_heads": heads[2],
        "layer_types": [
            "sliding_attention" if layer % 6 else "full_attention" for layer in range(1, layers + 1)
        ],
        "sliding_window": 1024,
        "head_dim": 256,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "use_double_wide_mlp": False,
        "vocab_size": 262_144,
    }
    return RealModel(262_144, config | sizes)


MODELS = {
    "Qwen3.5-9B": _qwen("qwen3_5", 32, (16, 4, 32), hidden_size=4096, intermediate_size=12_288),
    "Qwen3.5-27B": _qwen("qwen3_5", 64, (24, 4, 48), hidden_size=5120, intermediate_size=17_408),
    "Qwen3.5-35B-A3B": _qwen(
        "qwen3_5_moe",
        40,
        (16, 2, 32),
        hidden_size=2048,
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
    "gemma-4-26B-A4B": _gemma(
        30,
        (16, 8, 2),
        hidden_size=2816,
        intermediate_size=2112,
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
    ),
    "gemma-4-31B": _gemma(60, (32, 16, 4), hidden_size=5376, intermediate_size=21_504),
    "gpt-oss-20b": RealModel(
        131_072, {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
    ),
    "GLM-4.7-Flash": RealModel(202_752, {"model_type": "glm4_moe_lite"}),
}


def build(name: str) -> Any:
    """Return that model of mlx-lm, with weights that have shapes and are never computed."""
    import mlx.core as mx

    nn = import_module("mlx.nn")
    config = MODELS[name].config
    module = import_module(f"mlx_lm.models.{config['model_type']}")
    model = module.Model(module.ModelArgs.from_dict(config))
    model.set_dtype(mx.bfloat16)

    def quantisation(path: str, layer: Any) -> bool | dict[str, Any]:
        is_possible = hasattr(layer, "to_quantized") and layer.weight.shape[-1] % 64 == 0
        if not is_possible or config["model_type"] != "gpt_oss":
            return is_possible
        if "experts" in path:
            return {"group_size": 32, "bits": 4, "mode": "mxfp4"}
        return {"group_size": 64, "bits": 8}

    nn.quantize(model, group_size=64, bits=4, class_predicate=quantisation)
    model.eval()
    return model
