"""A script that writes SmolLM2 as a GGUF in Q8_0: smollm.py FOLDER."""

import json
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "layer_norm_rms_eps": "rms_norm_eps",
    "rope_freq_base": "rope_theta",
}


def _weights(path: str) -> Iterator[tuple[str, Any]]:
    """Yield each weight as float32. NumPy has no bfloat16, which is the upper half of a float32."""
    import numpy as np

    for name, tensor in import_module("safetensors").deserialize(Path(path).read_bytes()):
        halves = np.frombuffer(tensor["data"], np.uint16).reshape(tensor["shape"])
        yield name, (halves.astype(np.uint32) << 16).view(np.float32)


def main(folder: str) -> None:
    import gguf
    from huggingface_hub import hf_hub_download

    config = json.loads(Path(hf_hub_download(_REPOSITORY, "config.json")).read_text())
    writer = gguf.GGUFWriter(Path(folder, "smollm2.gguf"), "llama")
    for ours, theirs in _SETTINGS.items():
        getattr(writer, f"add_{ours}")(config[theirs])
    tiny = import_module("tiny")  # the script beside this one
    tiny.add_tokenizer(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head = config["hidden_size"] // config["num_attention_heads"]
    for name, weight in _weights(hf_hub_download(_REPOSITORY, "model.safetensors")):
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # RoPE pairs neighbours here
            paired = weight.reshape(-1, 2, head // 2, weight.shape[1]).swapaxes(1, 2)
            weight = paired.reshape(weight.shape)
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.ndim == 2 else "F32"]
        stored = gguf.quantize(weight, kind)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored, raw_dtype=kind)
    tiny.finish(writer)


if __name__ == "__main__":
    main(sys.argv[1])
