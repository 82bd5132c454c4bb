"""A script that writes a GGUF for each kind of memory, and two adapters: memory_kinds.py FOLDER.

Each character is a token, which makes long prompts and full log-probabilities cheap.
"""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

# Each kind has an architecture and a number of layers.
KINDS = {
    "dense": ("llama", 4),
    "sliding": ("gemma3", 6),
    "chunked": ("llama4", 4),
    "recurrent": ("mamba", 2),
    "hybrid": ("lfm2", 4),
    "deltanet": ("qwen35", 4),
}
_WIDTH = 64
_STATE = 16
_RANK = 4
_EXPERTS = 2
_SPECIAL = ("<|end|>", "<|im_start|>", "<|im_end|>")
# Byte-level BPE has its own letters for a space and a line feed, and wants at least one merge.
_TOKENS = (*_SPECIAL, "Ġ", "Ċ", *map(chr, range(33, 127)), "~~")
_TEMPLATE = (
    "{% for message in messages %}"
    "{% if not loop.first %}<|im_start|>{{ message.role }}\n{% endif %}"
    "{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SETTINGS: dict[str, dict[str, int]] = {
    "llama4": {
        "expert_count": _EXPERTS,
        "expert_used_count": 1,
        "expert_feed_forward_length": _WIDTH,
        "interleave_moe_layer_step": 0,
    },
    "mamba": {
        "ssm_conv_kernel": 4,
        "ssm_inner_size": 2 * _WIDTH,
        "ssm_state_size": _STATE,
        "ssm_time_step_rank": _RANK,
    },
}
_MAMBA_LAYER = {
    "attn_norm": (_WIDTH,),
    "ssm_in": (4 * _WIDTH, _WIDTH),
    "ssm_conv1d": (2 * _WIDTH, 4),
    "ssm_x": (_RANK + 2 * _STATE, 2 * _WIDTH),
    "ssm_dt": (2 * _WIDTH, _RANK),
    "ssm_a": (2 * _WIDTH, _STATE),
    "ssm_out": (_WIDTH, 2 * _WIDTH),
    "ssm_conv1d.bias": (2 * _WIDTH,),
    "ssm_dt.bias": (2 * _WIDTH,),
    "ssm_d": (2 * _WIDTH,),
}


def _add_tokenizer(writer: Any) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(_TOKENS)
    writer.add_token_types([3 if token in _SPECIAL else 1 for token in _TOKENS])
    writer.add_token_merges(["~ ~"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
    writer.add_add_bos_token(False)
    writer.add_chat_template(_TEMPLATE)


def _write_model(tiny: Any, writer: Any, architecture: str, layers: int) -> None:
    tiny.describe(writer, architecture, layers)
    for name, value in _SETTINGS.get(architecture, {}).items():
        getattr(writer, f"add_{name}")(value)
    _add_tokenizer(writer)
    table = (len(_TOKENS), _WIDTH)
    if architecture == "lfm2":
        shapes = {"token_embd_norm": (_WIDTH,), "token_embd": table}
    else:
        shapes = {"output_norm": (_WIDTH,), "token_embd": table, "output": table}
    like = "llama" if architecture == "llama4" else architecture
    for index in range(layers):
        layer = _MAMBA_LAYER if architecture == "mamba" else tiny.layer_shapes(like, index)
        shapes.update(tiny.in_block(index, layer))
    for name, shape in shapes.items():
        weight = tiny.random_weight(name, shape)
        if name in ("token_embd", "output"):  # so that no reply ends early
            weight[: len(_SPECIAL)] *= 0.01
        suffix = "" if name.endswith(("ssm_a", "ssm_d", ".bias")) else ".weight"
        writer.add_tensor(name + suffix, weight)


def _write_adapter(tiny: Any, writer: Any, number: int) -> None:
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", _RANK)
    for index in range(KINDS["dense"][1]):
        for part, shape in (("a", (_RANK, _WIDTH)), ("b", (_WIDTH, _RANK))):
            name = f"blk.{index}.attn_v.weight.lora_{part}"
            writer.add_tensor(name, tiny.random_weight(f"{number} {name}", shape))


def main(folder: str) -> None:
    import gguf

    tiny = import_module("tiny")  # beside this script
    for kind, (architecture, layers) in KINDS.items():
        writer = gguf.GGUFWriter(Path(folder, f"{kind}.gguf"), architecture)
        _write_model(tiny, writer, architecture, layers)
        tiny.finish(writer)
    for number in range(2):
        writer = gguf.GGUFWriter(Path(folder, f"adapter-{number}.gguf"), KINDS["dense"][0])
        _write_adapter(tiny, writer, number)
        tiny.finish(writer)
    writer = gguf.GGUFWriter(Path(folder, "activated-adapter.gguf"), KINDS["dense"][0])
    types = gguf.GGUFValueType
    writer.add_key_value("adapter.alora.invocation_tokens", [10], types.ARRAY, types.UINT32)
    _write_adapter(tiny, writer, 0)
    tiny.finish(writer)


if __name__ == "__main__":
    main(sys.argv[1])
