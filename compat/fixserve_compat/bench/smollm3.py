"""A script that writes SmolLM3-3B as a GGUF in Q4_0: smollm3.py FOLDER.

It downloads 6 GB, and writes 1.9 GB.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FILE_NAME = "smollm3.gguf"
_REPOSITORY = "HuggingFaceTB/SmolLM3-3B"
# Each of GGUF's settings, with its key in config.json.
_SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "layer_norm_rms_eps": "rms_norm_eps",
    "rope_freq_base": "rope_theta",
    "bos_token_id": "bos_token_id",
    "eos_token_id": "eos_token_id",
}


def _add_tokenizer(writer: Any, source: Path, size: int) -> None:
    from gguf import TokenType

    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    texts = {number: text for text, number in tokenizer["model"]["vocab"].items()}
    kinds = [TokenType.NORMAL] * size
    for token in tokenizer["added_tokens"]:
        texts[token["id"]] = token["content"]
        kinds[token["id"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smaug-bpe")
    writer.add_token_list([texts[number] for number in range(size)])
    writer.add_token_types(kinds)
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_add_bos_token(False)
    writer.add_chat_template((source / "chat_template.jinja").read_text(encoding="utf-8"))


def _weights(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the tensors of a safetensors file in float32, one at a time to spare memory."""
    import numpy as np

    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_size))
    header.pop("__metadata__", None)
    for name, tensor in header.items():
        offset = 8 + header_size + tensor["data_offsets"][0]
        halves = np.memmap(path, np.uint16, "r", offset, tuple(tensor["shape"]))
        # NumPy has no bfloat16, which is the upper half of a float32.
        yield name, (np.asarray(halves).astype(np.uint32) << 16).view(np.float32)


def _precision(name: str, weight: Any) -> str:
    if weight.ndim == 1:
        return "F32"
    return "Q8_0" if "embed" in name else "Q4_0"


def main(folder: str) -> None:
    import gguf
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "model*.safetensors", "*.jinja"]
    source = Path(snapshot_download(_REPOSITORY, allow_patterns=wanted))
    config = json.loads((source / "config.json").read_bytes())
    writer = gguf.GGUFWriter(Path(folder, FILE_NAME), "smollm3")
    for setting, key in _SETTINGS.items():
        getattr(writer, f"add_{setting}")(config[key])
    _add_tokenizer(writer, source, config["vocab_size"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.SMOLLM3, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for path in sorted(source.glob("model*.safetensors")):
        for name, weight in _weights(path):
            if name.endswith(("q_proj.weight", "k_proj.weight")):  # RoPE pairs neighbours here
                paired = weight.reshape(-1, 2, head_size // 2, weight.shape[1]).swapaxes(1, 2)
                weight = paired.reshape(weight.shape)
            kind = gguf.GGMLQuantizationType[_precision(name, weight)]
            stored_name = names.get_name(name, try_suffixes=(".weight",))
            writer.add_tensor(stored_name, gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(sys.argv[1])
