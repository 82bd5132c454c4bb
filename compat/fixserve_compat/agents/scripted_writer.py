"""A script that writes a model that says chosen texts. Its argument is a folder with a job.json.

The job has a chat `template`, a `context` size, the `marks` that are tokens of their own, the
`sampling` that the model recommends, and `scripts`: a text for each cue. The model says the text of
the last cue, in that order, that stands anywhere in its prompt, and that of "" if none does. So no
server needs a hook. At `FOR_EVER` it goes on with a word without end. It says the rest of such a
text only if that is begun for it. If the job `is_hybrid`, the model is a Falcon-H1, whose recurrent
state adds nothing to the result.

Texts are cut into pieces, which become tokens. One attention head brings the cue to the last
position. A unit of the MLP for each step of each text then votes for the piece that follows the
last one. Where none does, the text's first piece wins.
"""

import json
import re
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

FOR_EVER = " lalala"
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_START = 1
_END = 2
# llama-cpp-python cannot decode a token of more than 32 bytes.
_MOST_BYTES = 32
_PIECE_LETTERS = 8
_LETTERS_IN_A_LONG_TEXT = 28
_LONG_TEXT = 10_000
_VOTE = 400.0
_GATE = "model.layers.0.mlp.gate_proj.weight"
_KEY = "model.layers.0.self_attn.k_proj.weight"
# These are the sizes of a hybrid model's Mamba mixer, which has one head and one group.
_MIXER_WIDTH = 32
_MIXER_STATE = 16
_MIXER_KERNEL = 4
# Falcon-H1 has its own names for these.
_IN_A_HYBRID = {
    "mlp": "feed_forward",
    "post_attention_layernorm": "pre_ff_layernorm",
    "model.norm": "model.final_layernorm",
}
Scripts = dict[str, list[int]]


class Vocabulary:
    """SmolLM2's vocabulary, with the marks, the cues and the pieces added."""

    def __init__(self, marks: list[str], cues: list[str]) -> None:
        from huggingface_hub import hf_hub_download

        self.file = json.loads(Path(hf_hub_download(_TOKENIZER, "tokenizer.json")).read_bytes())
        self.ids: dict[str, int] = self.file["model"]["vocab"]
        self._marks = marks
        for text in (*marks, *cues):
            if not text or text in self.ids:
                continue
            self.ids[text] = len(self.ids)
            # As in real models, these are the ones that a server leaves out of its text.
            is_special = text.startswith(("<|", "["))
            flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
            added = {"id": self.ids[text], "content": text, "special": is_special}
            self.file["added_tokens"].append(added | flags)
        self._size = len(self.ids)

    def tokens_of(self, text: str) -> list[int]:
        """Cut a script into tokens, and add those that are new.

        Each token has one successor, so only the endless word may come twice. A repeated mark is
        spelt in pieces.
        """
        before, is_endless, after = text.partition(FOR_EVER)
        if is_endless:
            word = self.ids.setdefault(_spelt(FOR_EVER), len(self.ids))
            return [*self.tokens_of(before), word, word, *self.tokens_of(after)]
        tokens: list[int] = []
        marks = "|".join(map(re.escape, self._marks))
        start = 0
        for mark in re.finditer(marks, text):
            token = self.ids[mark[0]]
            if token not in tokens:
                tokens.extend(self._pieces(text[start : mark.start()], tokens))
                tokens.append(token)
                start = mark.end()
        tokens.extend(self._pieces(text[start:], tokens))
        return tokens

    def _pieces(self, text: str, taken: list[int]) -> Iterator[int]:
        """Yield a text's tokens. Added ones are preferred, since no prompt can end with those."""
        # The model's size grows with the square of its tokens.
        letters = _LETTERS_IN_A_LONG_TEXT if len(text) > _LONG_TEXT else _PIECE_LETTERS
        while text:
            choices = [text[:size] for size in range(letters, 0, -1)]
            choices = [each for each in choices if len(_spelt(each)) <= _MOST_BYTES]
            if len(text) <= _PIECE_LETTERS + 2:
                choices.insert(0, text)
            unused = [piece for piece in choices if self.ids.get(_spelt(piece)) not in taken]
            piece = next((piece for piece in unused if self._is_added(piece)), unused[0])
            yield self.ids.setdefault(_spelt(piece), len(self.ids))
            text = text[len(piece) :]

    def _is_added(self, piece: str) -> bool:
        return self.ids.get(_spelt(piece), self._size) >= self._size

    def kinds(self) -> list[int]:
        """Return each token's type in GGUF: 1 is normal, 3 control and 4 user-defined."""
        added = {token["id"]: 3 if token["special"] else 4 for token in self.file["added_tokens"]}
        return [added.get(token, 1) for token in range(len(self.ids))]


def _spelt(text: str) -> str:
    """Spell a text in a byte-level vocabulary. A lone surrogate stands for a byte of no UTF-8."""
    from gguf.vocab import bytes_to_unicode

    return "".join(map(bytes_to_unicode().get, text.encode(errors="surrogateescape")))


def _padded(count: int) -> int:
    """Round up to a multiple of 32."""
    return -(-count // 32) * 32


def _with_end(tokens: list[int]) -> list[int]:
    is_endless = tokens[-2:-1] == tokens[-1:]
    return tokens if is_endless else [*tokens, _END]


def _successors(tokens: list[int]) -> dict[int, int]:
    """Return the token that follows each. The endless word is followed by itself."""
    successors: dict[int, int] = {}
    for before, token in pairwise(tokens):
        successors.setdefault(before, token)
    return successors


def _weights(size: int, scripts: Scripts, cue_ids: dict[str, int]) -> dict[str, Any]:
    """Return the weights of the model.

    Axis 0 of the hidden state is a constant, and axis 1 stands for any token that has none of its
    own. An axis for each script follows, and then one for each token of the scripts and cues.
    """
    import numpy as np

    said = [_with_end(tokens) for tokens in scripts.values()]
    steps = [
        (rank, *pair) for rank, tokens in enumerate(said) for pair in _successors(tokens).items()
    ]
    own = dict.fromkeys([*(token for tokens in said for token in tokens), *cue_ids.values()])
    axis_of = {token: 2 + len(scripts) + index for index, token in enumerate(own)}
    width = _padded(2 + len(scripts) + len(own))
    inner = _padded(len(steps))
    head_size = _padded(len(scripts))
    # What a norm makes of a 1 when two axes are set, and later, when the script's is set too.
    scale = (width / 2) ** 0.5
    later_scale = (width / 3) ** 0.5

    embedding = np.zeros((size, width), np.float32)
    head = np.zeros((size, width), np.float32)
    embedding[:, :2] = 1
    for token, axis in axis_of.items():
        embedding[token, 1] = 0
        embedding[token, axis] = 1
        head[token, axis] = 1

    # Attention finds the cue of the highest rank, and sets the axis of its script.
    query = np.zeros((head_size, width), np.float32)
    key = np.zeros((head_size, width), np.float32)
    value = np.zeros((head_size, width), np.float32)
    output = np.zeros((width, head_size))
    query[-1, 0] = head_size**0.5 / scale  # RoPE leaves the last dimension nearly alone
    output[2 : 2 + len(scripts), : len(scripts)] = np.eye(len(scripts))
    for rank, (cue, tokens) in enumerate(scripts.items()):
        if cue:
            key[-1, axis_of[cue_ids[cue]]] = 25 * (rank + 1) / scale
            value[rank, axis_of[cue_ids[cue]]] = 1 / scale
        else:
            value[rank, [axis_of[token] for token in cue_ids.values()]] = -1 / scale
            value[rank, 0] = 1 / scale
        head[said[rank], 2 + rank] = 0.2  # for when a grammar has led it astray
        head[tokens[0], 2 + rank] = 2

    # A unit of the MLP fires if both its script's axis and the last token's are set.
    gate = np.zeros((inner, width))
    up = np.zeros((inner, width))
    down = np.zeros((width, inner))
    for unit, (rank, before, token) in enumerate(steps):
        gate[unit, [0, 2 + rank, axis_of[before]]] = np.array([-60, 40, 40]) / later_scale
        up[unit, 0] = 1 / 20 / later_scale
        down[axis_of[token], unit] = 4

    norm = np.ones(width, np.float32)
    weights = {
        "model.embed_tokens": embedding,
        "lm_head": head * _VOTE / scale,
        "model.norm": norm,
        "model.layers.0.self_attn.q_proj": query,
        "model.layers.0.self_attn.k_proj": key,
        "model.layers.0.self_attn.v_proj": value,
        "model.layers.0.self_attn.o_proj": output,
        "model.layers.0.input_layernorm": norm,
        "model.layers.0.post_attention_layernorm": norm,
        "model.layers.0.mlp.gate_proj": gate,
        "model.layers.0.mlp.up_proj": up,
        "model.layers.0.mlp.down_proj": down,
    }
    return {f"{name}.weight": weight.astype(np.float32) for name, weight in weights.items()}


def _mixer(width: int) -> dict[str, Any]:
    """Return the weights of a Mamba mixer whose output is always zero."""
    import numpy as np

    convolved = _MIXER_WIDTH + 2 * _MIXER_STATE
    shapes = {
        "in_proj.weight": (_MIXER_WIDTH + convolved + 1, width),
        "conv1d.weight": (convolved, _MIXER_KERNEL),
        "conv1d.bias": (convolved,),
        "dt_bias": (1,),
        "A_log": (1,),
        "D": (1,),
        "out_proj.weight": (width, _MIXER_WIDTH),
    }
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


def _as_a_hybrid_for_mlx(weights: dict[str, Any], width: int) -> dict[str, Any]:
    renamed = {}
    for name, weight in weights.items():
        for old, new in _IN_A_HYBRID.items():
            name = name.replace(old, new)
        renamed[name] = weight
    mixer = _mixer(width)
    # In this layout, mlx-lm takes the weights as they are and applies no multiplier.
    mixer["conv1d.weight"] = mixer["conv1d.weight"][:, :, None]
    return renamed | {f"model.layers.0.mamba.{name}": weight for name, weight in mixer.items()}


def _mixer_for_gguf(width: int) -> dict[str, Any]:
    mixer = _mixer(width)
    return {
        "blk.0.ssm_in.weight": mixer["in_proj.weight"],
        "blk.0.ssm_conv1d.weight": mixer["conv1d.weight"],
        "blk.0.ssm_conv1d.bias": mixer["conv1d.bias"],
        "blk.0.ssm_dt.bias": mixer["dt_bias"],
        "blk.0.ssm_a": mixer["A_log"][:, None] - 1,
        "blk.0.ssm_d": mixer["D"][:, None],
        "blk.0.ssm_out.weight": mixer["out_proj.weight"],
    }


def _write_mlx(folder: Path, job: Any, vocabulary: Vocabulary, weights: dict[str, Any]) -> None:
    from safetensors.numpy import save_file

    size, width = weights["lm_head.weight"].shape
    config = {
        "model_type": "llama",
        "vocab_size": size,
        "hidden_size": width,
        "head_dim": len(weights[_KEY]),
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "intermediate_size": len(weights[_GATE]),
        "rms_norm_eps": 1e-9,
        "rope_theta": 1e12,
        "max_position_embeddings": job["context"],
        "eos_token_id": _END,
        "tie_word_embeddings": False,
    }
    if job["is_hybrid"]:
        config |= {
            "model_type": "falcon_h1",
            "mamba_d_ssm": _MIXER_WIDTH,
            "mamba_d_head": _MIXER_WIDTH,
            "mamba_d_state": _MIXER_STATE,
            "mamba_d_conv": _MIXER_KERNEL,
            "mamba_n_heads": 1,
        }
        weights = _as_a_hybrid_for_mlx(weights, width)
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": job["template"],
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "pad_token": "<|im_end|>",
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    if job["sampling"]:
        (folder / "generation_config.json").write_text(json.dumps(job["sampling"]))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary.file))
    save_file(weights, folder / "model.safetensors", {"format": "mlx"})


def _write_gguf(path: Path, job: Any, vocabulary: Vocabulary, weights: dict[str, Any]) -> None:
    import gguf

    merges = vocabulary.file["model"]["merges"]
    settings = {
        "block_count": 1,
        "head_count": 1,
        "head_count_kv": 1,
        "key_length": len(weights[_KEY]),
        "value_length": len(weights[_KEY]),
        "rope_dimension_count": len(weights[_KEY]),
        "context_length": job["context"],
        "feed_forward_length": len(weights[_GATE]),
        "embedding_length": len(weights["model.norm.weight"]),
        "bos_token_id": _START,
        "eos_token_id": _END,
        "add_bos_token": False,
        "layer_norm_rms_eps": 1e-9,
        "rope_freq_base": 1e12,
        "chat_template": job["template"],
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": list(vocabulary.ids),
        "token_types": vocabulary.kinds(),
        "token_merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in merges],
    }
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    tensors = {names.get_name(name, try_suffixes=(".weight",)): w for name, w in weights.items()}
    if job["is_hybrid"]:
        settings |= {
            "ssm_conv_kernel": _MIXER_KERNEL,
            "ssm_inner_size": _MIXER_WIDTH,
            "ssm_state_size": _MIXER_STATE,
            "ssm_time_step_rank": 1,
            "ssm_group_count": 1,
        }
        tensors["blk.0.ffn_norm"] = tensors.pop("blk.0.ffn_norm.weight")
        tensors |= _mixer_for_gguf(settings["embedding_length"])
    writer = gguf.GGUFWriter(path, "falcon-h1" if job["is_hybrid"] else "llama")
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    for name, value in job["sampling"].items():
        writer.add_float32(f"general.sampling.{name.replace('temperature', 'temp')}", value)
    for name, weight in tensors.items():
        writer.add_tensor(name, weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    vocabulary = Vocabulary(job["marks"], list(job["scripts"]))
    scripts = {cue: vocabulary.tokens_of(text) for cue, text in job["scripts"].items()}
    cue_ids = {cue: vocabulary.ids[cue] for cue in scripts if cue}
    weights = _weights(len(vocabulary.ids), scripts, cue_ids)
    _write_mlx(folder / "mlx", job, vocabulary, weights)
    _write_gguf(folder / "model.gguf", job, vocabulary, weights)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
