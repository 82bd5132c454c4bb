"""A script that writes random-weight GGUF models, one for each kind of state: tiny.py FOLDER."""

import json
import sys
import zlib
from pathlib import Path
from typing import Any

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WIDTH = 64
_HIDDEN = 128
_HEADS = 2
_HEAD = 32
# Each kind has an architecture and a number of layers. Gemma's sixth is its first global one.
_KINDS = {
    "dense": ("llama", 4),
    "sliding": ("gemma3", 6),
    "hybrid": ("lfm2", 4),
    "deltanet": ("qwen35", 4),
    "caller": ("llama", 1),
    "wide": ("llama", 4),
}
# With heads of this size a token takes 64 kB of KV cache, as in a large model.
_WIDE_HEAD = 1024
# The "caller" model has these biases, so that it writes a short tool call under a grammar.
CALL_AT_ONCE = {"<|im_end|>": 95, "\\_": 90, '"': 60, "}": 45, "{": 30, ":": 30, ",": 30}

Shapes = dict[str, tuple[int, ...]]

_CONVOLUTION: Shapes = {
    "shortconv.conv": (_WIDTH, 3),
    "shortconv.in_proj": (3 * _WIDTH, _WIDTH),
    "shortconv.out_proj": (_WIDTH, _WIDTH),
}
_DELTA_NET: Shapes = {
    "attn_gate": (_WIDTH, _WIDTH),
    "ssm_out": (_WIDTH, _WIDTH),
    "ssm_alpha": (_HEADS, _WIDTH),
    "ssm_beta": (_HEADS, _WIDTH),
    "ssm_a": (_HEADS,),
    "ssm_dt.bias": (_HEADS,),
    "attn_qkv": (3 * _WIDTH, _WIDTH),
    "ssm_conv1d": (3 * _WIDTH, 4),
    "ssm_norm": (_HEAD,),
}
_WIDE_ATTENTION: Shapes = {
    "attn_q": (_HEADS * _WIDE_HEAD, _WIDTH),
    "attn_k": (_HEADS * _WIDE_HEAD, _WIDTH),
    "attn_v": (_HEADS * _WIDE_HEAD, _WIDTH),
    "attn_output": (_WIDTH, _HEADS * _WIDE_HEAD),
}


def layer_shapes(architecture: str, index: int) -> Shapes:
    """Return the shapes of one layer's weights. A hybrid's even layers have no attention."""
    shapes: Shapes = {
        "attn_norm": (_WIDTH,),
        "ffn_down": (_WIDTH, _HIDDEN),
        "ffn_gate": (_HIDDEN, _WIDTH),
        "ffn_up": (_HIDDEN, _WIDTH),
    }
    norms = {"gemma3": ("ffn", "post_attention", "post_ffw"), "qwen35": ("post_attention",)}
    for name in norms.get(architecture, ("ffn",)):
        shapes[f"{name}_norm"] = (_WIDTH,)
    if architecture == "lfm2" and index % 2 == 0:
        return shapes | _CONVOLUTION
    if architecture == "qwen35" and index % 2 == 0:
        return shapes | _DELTA_NET
    for name in ("q", "k", "v", "output"):
        shapes[f"attn_{name}"] = (_WIDTH, _WIDTH)
    if architecture != "llama":
        shapes["attn_q_norm"] = (_HEAD,)
        shapes["attn_k_norm"] = (_HEAD,)
    if architecture == "qwen35":
        shapes["attn_q"] = (2 * _WIDTH, _WIDTH)
    return shapes


def in_block(index: int, layer: Shapes) -> Shapes:
    """Return a layer's shapes under their full names."""
    return {f"blk.{index}.{name}": shape for name, shape in layer.items()}


def describe(writer: Any, architecture: str, layers: int, head: int = _HEAD) -> None:
    """Write the metadata that gives a model's sizes."""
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
        settings["key_length"] = head
        settings["value_length"] = head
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
    """Write SmolLM2's tokenizer and chat template, and return the id of each token."""
    from huggingface_hub import hf_hub_download

    def read(name: str) -> Any:
        return json.loads(Path(hf_hub_download(_TOKENIZER, name)).read_text(encoding="utf-8"))

    tokenizer = read("tokenizer.json")
    config = read("tokenizer_config.json")
    ids = tokenizer["model"]["vocab"]
    merges = tokenizer["model"]["merges"]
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


def _model_shapes(kind: str, vocabulary_size: int) -> Shapes:
    architecture, layers = _KINDS[kind]
    table = (vocabulary_size, _WIDTH)
    shapes: Shapes
    if architecture == "lfm2":
        shapes = {"token_embd": table, "token_embd_norm": (_WIDTH,)}
    else:
        shapes = {"token_embd": table, "output_norm": (_WIDTH,), "output": table}
    for index in range(layers):
        layer = layer_shapes(architecture, index)
        if kind == "wide":
            layer.update(_WIDE_ATTENTION)
        shapes.update(in_block(index, layer))
    return shapes


def _bias_toward_a_call(name: str, weight: Any, ids: dict[str, int]) -> None:
    """Make the first feature a constant, whose weights in the output then act as biases."""
    if name == "token_embd":
        weight[:, 0] = 100
    elif name == "output":
        weight[:, 0] = 0
        for text, bias in CALL_AT_ONCE.items():
            weight[ids[text], 0] = bias / 8


def main(folder: str) -> None:
    import gguf

    for kind, (architecture, layers) in _KINDS.items():
        writer = gguf.GGUFWriter(Path(folder, f"{kind}.gguf"), architecture)
        describe(writer, architecture, layers, _WIDE_HEAD if kind == "wide" else _HEAD)
        ids = add_tokenizer(writer)
        for name, shape in _model_shapes(kind, len(ids)).items():
            weight = random_weight(name, shape)
            if kind == "caller":
                _bias_toward_a_call(name, weight, ids)
            suffix = "" if name.endswith(("ssm_a", ".bias")) else ".weight"
            writer.add_tensor(name + suffix, weight)
        finish(writer)


if __name__ == "__main__":
    main(sys.argv[1])
