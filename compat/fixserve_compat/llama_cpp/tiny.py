"""A script that writes random-weight GGUF models, one for each kind of state: tiny.py FOLDER."""

import json
import sys
import zlib
from pathlib import Path
from typing import Any

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WIDTH, _HIDDEN, _HEADS, _HEAD = 64, 128, 2, 32
# The kind, its architecture, and its layers. Gemma's sixth layer is its first global one.
_KINDS = {
    "dense": ("llama", 4),
    "sliding": ("gemma3", 6),
    "hybrid": ("lfm2", 4),
    "deltanet": ("qwen35", 4),
    "caller": ("llama", 1),
    "wide": ("llama", 4),
}
# With these a token's rows take 64 kB, as in a large model.
_WIDE_HEAD = 1024
# What the caller prefers, most of all first, wherever a grammar allows it: a short tool call.
CALL_AT_ONCE = {"<|im_end|>": 95, "\\_": 90, '"': 60, "}": 45, "{": 30, ":": 30, ",": 30}
Shapes = dict[str, tuple[int, ...]]


def layer_shapes(architecture: str, index: int) -> Shapes:
    vector, square = (_WIDTH,), (_WIDTH, _WIDTH)
    shapes: Shapes = {"attn_norm": vector, "ffn_down": (_WIDTH, _HIDDEN)}
    shapes |= dict.fromkeys(("ffn_gate", "ffn_up"), (_HIDDEN, _WIDTH))
    norms = {"gemma3": ("ffn", "post_attention", "post_ffw"), "qwen35": ("post_attention",)}
    shapes |= {f"{name}_norm": vector for name in norms.get(architecture, ("ffn",))}
    if architecture == "lfm2" and index % 2 == 0:
        convolution = {"conv": (_WIDTH, 3), "in_proj": (3 * _WIDTH, _WIDTH), "out_proj": square}
        return shapes | {f"shortconv.{name}": shape for name, shape in convolution.items()}
    if architecture == "qwen35" and index % 2 == 0:
        shapes |= dict.fromkeys(("attn_gate", "ssm_out"), square)
        shapes |= dict.fromkeys(("ssm_alpha", "ssm_beta"), (_HEADS, _WIDTH))
        shapes |= dict.fromkeys(("ssm_a", "ssm_dt.bias"), (_HEADS,))
        shapes |= {"attn_qkv": (3 * _WIDTH, _WIDTH), "ssm_conv1d": (3 * _WIDTH, 4)}
        return shapes | {"ssm_norm": (_HEAD,)}
    shapes |= {f"attn_{name}": square for name in ("q", "k", "v", "output")}
    if architecture != "llama":
        shapes |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (_HEAD,))
    return shapes | ({"attn_q": (2 * _WIDTH, _WIDTH)} if architecture == "qwen35" else {})


def describe(writer: Any, architecture: str, layers: int, head: int = _HEAD) -> None:
    settings: dict[str, Any] = {
        "context_length": 32768,
        "embedding_length": _WIDTH,
        "feed_forward_length": _HIDDEN,
        "block_count": layers,
        "head_count": _HEADS,
        "head_count_kv": [0, _HEADS] * (layers // 2) if architecture == "lfm2" else _HEADS,
        "layer_norm_rms_eps": 1e-5,
        "rope_dimension_count": head,
    }
    if head != _HEAD:
        settings |= {"key_length": head, "value_length": head}
    extras: dict[str, dict[str, Any]] = {
        "gemma3": {"sliding_window": 64},
        "lfm2": {"shortconv_l_cache": 3},
        "qwen35": {
            "rope_dimension_sections": [6, 5, 5, 0],
            "ssm_conv_kernel": 4,
            "ssm_inner_size": _WIDTH,
            "ssm_state_size": _HEAD,
            "ssm_time_step_rank": _HEADS,
            "ssm_group_count": _HEADS,
            "full_attention_interval": 2,
        },
    }
    for name, value in (settings | extras.get(architecture, {})).items():
        getattr(writer, f"add_{name}")(value)


def add_tokenizer(writer: Any) -> dict[str, int]:
    from huggingface_hub import hf_hub_download

    tokenizer, config = (
        json.loads(Path(hf_hub_download(_TOKENIZER, name)).read_text(encoding="utf-8"))
        for name in ("tokenizer.json", "tokenizer_config.json")
    )
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    control = {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types([3 if token in control else 1 for token in range(len(ids))])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(False)
    writer.add_chat_template(config["chat_template"])
    return dict(ids)


def random_weight(name: str, shape: tuple[int, ...]) -> Any:
    import numpy as np

    if name.endswith("ssm_a"):  # a slow decay, so that old tokens still matter
        return np.full(shape, -0.01, np.float32)
    if len(shape) == 1:
        return np.ones(shape, np.float32)
    random = np.random.RandomState(zlib.crc32(name.encode()))
    return (random.standard_normal(shape) / np.sqrt(shape[-1])).astype(np.float32)


def finish(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(folder: str) -> None:
    import gguf

    for kind, (architecture, layers) in _KINDS.items():
        writer = gguf.GGUFWriter(Path(folder, f"{kind}.gguf"), architecture)
        describe(writer, architecture, layers, _WIDE_HEAD if kind == "wide" else _HEAD)
        ids = add_tokenizer(writer)
        table = (len(ids), _WIDTH)
        shapes: Shapes = {"token_embd": table}
        if architecture == "lfm2":
            shapes["token_embd_norm"] = (_WIDTH,)
        else:
            shapes |= {"output_norm": (_WIDTH,), "output": table}
        for index in range(layers):
            shapes |= {
                f"blk.{index}.{n}": shape for n, shape in layer_shapes(architecture, index).items()
            }
        for name in (name for name in shapes if kind == "wide"):
            if name.endswith(("attn_q", "attn_k", "attn_v", "attn_output")):
                shapes[name] = (_HEADS * _WIDE_HEAD, _WIDTH)[:: -1 if "output" in name else 1]
        for name, shape in shapes.items():
            suffix = "" if name.endswith(("ssm_a", ".bias")) else ".weight"
            weight = random_weight(name, shape)
            if kind == "caller" and name in ("token_embd", "output"):
                weight[:, 0] = 100 * (name == "token_embd")  # a constant feature, to act as a bias
                for text, bias in CALL_AT_ONCE.items() if name == "output" else ():
                    weight[ids[text], 0] = bias / 8
            writer.add_tensor(name + suffix, weight)
        finish(writer)


if __name__ == "__main__":
    main(sys.argv[1])
