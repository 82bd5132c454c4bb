"""A script that writes the models of `puppets`. Its argument is a folder with a job.json.

The job gives each model's name, its chat `template`, and the `pieces` of text that it can say.
All weights are zero, so every token is equally likely until a request says otherwise.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode
from safetensors.numpy import save_file

WIDTH = 32
CONTEXT = 16384
SPELLING = bytes_to_unicode()
# llama.cpp wants at least one merge. No prompt has these two bytes.
MERGE = (SPELLING[1], SPELLING[2])
START = "<puppet_start>"
END = "<puppet_end>"


def vocabulary_of(model):
    """Return the tokens, led by the end token and the pieces, so that a test knows their ids."""
    pieces = ["".join(SPELLING[byte] for byte in piece.encode()) for piece in model["pieces"]]
    tokens = [END, *pieces, START, "".join(MERGE), *SPELLING.values()]
    return list(dict.fromkeys([*tokens, *model["marks"]]))


def weights_of(vocabulary):
    matrices = [f"self_attn.{name}_proj" for name in "qkvo"]
    matrices += [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    shapes = {f"model.layers.0.{name}": (WIDTH, WIDTH) for name in matrices}
    shapes["model.layers.0.input_layernorm"] = WIDTH
    shapes["model.layers.0.post_attention_layernorm"] = WIDTH
    shapes["model.norm"] = WIDTH
    shapes["model.embed_tokens"] = (len(vocabulary), WIDTH)
    shapes["lm_head"] = (len(vocabulary), WIDTH)
    return {f"{name}.weight": np.zeros(shape, np.float32) for name, shape in shapes.items()}


def write_mlx(folder, model, vocabulary):
    config = {
        "model_type": "llama",
        "vocab_size": len(vocabulary),
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": CONTEXT,
        "eos_token_id": 0,
        "tie_word_embeddings": False,
    }
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    ids = {token: number for number, token in enumerate(vocabulary)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    tokenizer = {
        "added_tokens": [{"id": ids[mark], "content": mark, **flags} for mark in model["marks"]],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": ids, "merges": [" ".join(MERGE)]},
    }
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": model["template"],
        "bos_token": START,
        "eos_token": END,
    }
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    save_file(weights_of(vocabulary), folder / "model.safetensors", {"format": "mlx"})


def write_gguf(path, template, vocabulary):
    path.parent.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_chat_template(template)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(vocabulary)
    normal = gguf.TokenType.NORMAL
    control = gguf.TokenType.CONTROL
    writer.add_token_types([control if token in (START, END) else normal for token in vocabulary])
    writer.add_token_merges([" ".join(MERGE)])
    writer.add_bos_token_id(vocabulary.index(START))
    writer.add_eos_token_id(0)
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    for name, weight in weights_of(vocabulary).items():
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(folder):
    for name, model in json.loads((folder / "job.json").read_text()).items():
        vocabulary = vocabulary_of(model)
        write_mlx(folder / "mlx" / name, model, vocabulary)
        write_gguf(folder / "gguf" / f"{name}.gguf", model["template"], vocabulary)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
