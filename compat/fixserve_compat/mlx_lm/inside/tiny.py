"""Writes random-weight models, one for each kind of cache."""

import json
import shutil
import zlib
from importlib import import_module
from pathlib import Path
from typing import Any

_BASE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "head_dim": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 49152,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": False,
    "eos_token_id": 2,
}
_KINDS: dict[str, dict[str, Any]] = {
    "dense": {"model_type": "llama"},
    "draft": {"model_type": "llama"},
    # A token takes 64 kB of KV cache, as in a large model, and little else grows.
    "wide": {
        "model_type": "llama",
        "head_dim": 128,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
    },
    # A token takes 256 kB. MLX is slow on a CPU, and so reaches a large state much sooner.
    "deep": {
        "model_type": "llama",
        "head_dim": 128,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "num_hidden_layers": 16,
    },
    "sliding": {
        "model_type": "gemma3_text",
        "sliding_window": 64,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 32,
    },
    "hybrid": {
        "model_type": "qwen3_next",
        "full_attention_interval": 2,
        "partial_rotary_factor": 0.25,
        "linear_num_value_heads": 2,
        "linear_num_key_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_conv_kernel_dim": 4,
        "num_experts": 0,
        "num_experts_per_tok": 0,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "shared_expert_intermediate_size": 64,
        "moe_intermediate_size": 64,
    },
}


def write_models(folder: str, tokenizer_folder: str) -> None:
    import mlx.core as mx
    from mlx.utils import tree_flatten

    for kind, extra in _KINDS.items():
        config = _BASE | extra
        target = Path(folder, kind)
        target.mkdir()
        module = import_module(f"mlx_lm.models.{config['model_type']}")
        parameters = tree_flatten(module.Model(module.ModelArgs.from_dict(config)).parameters())
        weights = {name: mx.array(_weight(kind, name, array.shape)) for name, array in parameters}
        mx.save_safetensors(str(target / "model.safetensors"), weights)
        (target / "config.json").write_text(json.dumps(config))
        for file in Path(tokenizer_folder).glob("tokenizer*.json"):
            shutil.copyfile(file, target / file.name)


def _weight(kind: str, name: str, shape: tuple[int, ...]) -> Any:
    """Return a weight that depends on its name alone, and so is the same on every platform."""
    import numpy as np

    if name.endswith("A_log"):  # a slow decay, so that old tokens still matter
        return np.full(shape, -5, np.float32)
    if len(shape) == 1:  # Gemma adds 1 to its norms
        return np.full(shape, 0 if kind == "sliding" else 1, np.float32)
    random = np.random.RandomState(zlib.crc32(name.encode()))
    fan_in = int(np.prod(shape[1:]))
    weight = random.standard_normal(shape) / np.sqrt(fan_in)
    if kind == "draft":  # near enough to the dense model for some drafts to be accepted
        weight += 0.05 * random.standard_normal(shape) / np.sqrt(fan_in)
    return weight.astype(np.float32)
