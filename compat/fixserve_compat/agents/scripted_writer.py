"""A script that writes a model that says chosen texts. Its argument is a folder with a job.json.

The job has a chat `template`, a `context` size, the `marks` that are tokens of their own, and
`scripts`: a text for each cue. The model says the text of the last cue, in that order, that stands
anywhere in its prompt, and that of "" if none does. So no server needs a hook. A text that ends
with `FOR_EVER` goes on with a word without end.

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
_START, _END = 1, 2
# llama-cpp-python cannot decode a token of more than 32 bytes.
_PIECE_LETTERS = 8
_HEAD = 32
_VOTE = 400.0
_GATE = "model.layers.0.mlp.gate_proj.weight"
Scripts = dict[str, list[int]]


class Vocabulary:
    """SmolLM2's, with the marks, the cues and the pieces added."""

    def __init__(self, marks: list[str], cues: list[str]) -> None:
        from huggingface_hub import hf_hub_download

        self.file = json.loads(Path(hf_hub_download(_TOKENIZER, "tokenizer.json")).read_bytes())
        self.ids: dict[str, int] = self.file["model"]["vocab"]
        self._marks = marks
        for text in (text for text in (*marks, *cues) if text and text not in self.ids):
            self.ids[text] = len(self.ids)
            # As in real models, these are the ones that a server leaves out of its text.
            is_special = text.startswith(("<|", "["))
            flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
            added = {"id": self.ids[text], "content": text, "special": is_special}
            self.file["added_tokens"].append(added | flags)
        self._size = len(self.ids)

    def tokens_of(self, text: str) -> list[int]:
        """No other token comes twice, since each has one successor. A repeated mark is spelt."""
        if text.endswith(FOR_EVER):
            word = self.ids.setdefault(_spelt(FOR_EVER), len(self.ids))
            return [*self.tokens_of(text.removesuffix(FOR_EVER)), word, word]
        tokens: list[int] = []
        marks = "|".join(map(re.escape, self._marks))
        start = 0
        for mark in re.finditer(marks, text):
            if (token := self.ids[mark[0]]) not in tokens:
                tokens.extend(self._pieces(text[start : mark.start()], tokens))
                tokens.append(token)
                start = mark.end()
        tokens.extend(self._pieces(text[start:], tokens))
        return tokens

    def _pieces(self, text: str, taken: list[int]) -> Iterator[int]:
        """Added tokens where possible, so that no prompt ends with one."""
        while text:
            sizes = [len(text)] * (len(text) <= _PIECE_LETTERS + 2)
            choices = [text[:size] for size in (*sizes, *range(_PIECE_LETTERS, 0, -1))]
            unused = [piece for piece in choices if self.ids.get(_spelt(piece)) not in taken]
            piece = next((piece for piece in unused if self._is_added(piece)), unused[0])
            yield self.ids.setdefault(_spelt(piece), len(self.ids))
            text = text[len(piece) :]

    def _is_added(self, piece: str) -> bool:
        return self.ids.get(_spelt(piece), self._size) >= self._size

    def kinds(self) -> list[int]:
        """GGUF's: normal, control or user-defined."""
        added = {token["id"]: 3 if token["special"] else 4 for token in self.file["added_tokens"]}
        return [added.get(token, 1) for token in range(len(self.ids))]


def _spelt(text: str) -> str:
    """As a byte-level vocabulary has it. A lone surrogate stands for a byte that is not UTF-8."""
    from gguf.vocab import bytes_to_unicode

    return "".join(map(bytes_to_unicode().get, text.encode(errors="surrogateescape")))


def _weights(size: int, scripts: Scripts, cue_ids: dict[str, int]) -> dict[str, Any]:
    """The first axis is a constant and the second for any other token. Each script has one too."""
    import numpy as np

    said = [t if t[-2:-1] == t[-1:] else [*t, _END] for t in scripts.values()]
    steps = [(rank, *pair) for rank, tokens in enumerate(said) for pair in pairwise(tokens)]
    own = dict.fromkeys([*(token for tokens in said for token in tokens), *cue_ids.values()])
    axis_of = {token: 2 + len(scripts) + index for index, token in enumerate(own)}
    width, inner = (-(-count // 32) * 32 for count in (2 + len(scripts) + len(own), len(steps)))
    # What a norm makes of each one, beside the token's and then also the script's.
    scale, later_scale = (width / 2) ** 0.5, (width / 3) ** 0.5
    embedding, head = np.zeros((2, size, width), np.float32)
    query, key, value = np.zeros((3, _HEAD, width), np.float32)
    output, (gate, up, down) = np.zeros((width, _HEAD)), np.zeros((3, inner, width))
    embedding[:, :2] = 1
    for token, axis in axis_of.items():
        embedding[token, [1, axis]] = 0, 1
        head[token, axis] = 1
    query[-1, 0] = _HEAD**0.5 / scale  # RoPE leaves the last dimension nearly alone
    output[2 : 2 + len(scripts), : len(scripts)] = np.eye(len(scripts))
    for rank, (cue, tokens) in enumerate(scripts.items()):
        if cue:
            key[-1, axis_of[cue_ids[cue]]] = 25 * (rank + 1) / scale
            value[rank, axis_of[cue_ids[cue]]] = 1 / scale
        else:
            value[rank, [0, *map(axis_of.get, cue_ids.values())]] = -1 / scale
            value[rank, 0] = 1 / scale
        head[said[rank], 2 + rank] = 0.2  # for when a grammar has led it astray
        head[tokens[0], 2 + rank] = 2
    for unit, (rank, before, token) in enumerate(steps):
        gate[unit, [0, 2 + rank, axis_of[before]]] = np.array([-60, 40, 40]) / later_scale
        up[unit, 0], down[unit, axis_of[token]] = 1 / 20 / later_scale, 4
    norm = np.ones(width, np.float32)
    layer = {"self_attn.q_proj": query, "self_attn.k_proj": key, "self_attn.v_proj": value}
    layer |= {"self_attn.o_proj": output, "input_layernorm": norm, "post_attention_layernorm": norm}
    layer |= {"mlp.gate_proj": gate, "mlp.up_proj": up, "mlp.down_proj": down.T.copy()}
    weights = {"model.embed_tokens": embedding, "lm_head": head * _VOTE / scale, "model.norm": norm}
    weights |= {f"model.layers.0.{name}": weight for name, weight in layer.items()}
    return {f"{name}.weight": weight.astype(np.float32) for name, weight in weights.items()}


def _write_mlx(folder: Path, job: Any, vocabulary: Vocabulary, weights: dict[str, Any]) -> None:
    from safetensors.numpy import save_file

    size, width = weights["lm_head.weight"].shape
    config = {"model_type": "llama", "vocab_size": size, "hidden_size": width, "head_dim": _HEAD}
    config |= dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1)
    config |= {"intermediate_size": len(weights[_GATE]), "rms_norm_eps": 1e-9, "rope_theta": 1e12}
    config |= {"max_position_embeddings": job["context"], "eos_token_id": _END}
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": job["template"]}
    tokenizer |= {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    files = {"config": config | {"tie_word_embeddings": False}, "tokenizer_config": tokenizer}
    folder.mkdir()
    for name, content in (files | {"tokenizer": vocabulary.file}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    save_file(weights, folder / "model.safetensors", {"format": "mlx"})


def _write_gguf(path: Path, job: Any, vocabulary: Vocabulary, weights: dict[str, Any]) -> None:
    import gguf

    writer, merges = gguf.GGUFWriter(path, "llama"), vocabulary.file["model"]["merges"]
    settings = dict.fromkeys(("block_count", "head_count", "head_count_kv"), 1)
    settings |= dict.fromkeys(("key_length", "value_length", "rope_dimension_count"), _HEAD)
    settings |= {"context_length": job["context"], "feed_forward_length": len(weights[_GATE])}
    settings |= {"embedding_length": len(weights["model.norm.weight"])}
    settings |= {"bos_token_id": _START, "eos_token_id": _END, "add_bos_token": False}
    others = {"layer_norm_rms_eps": 1e-9, "rope_freq_base": 1e12, "chat_template": job["template"]}
    others |= {"tokenizer_model": "gpt2", "tokenizer_pre": "smollm"}
    others |= {"token_list": [*vocabulary.ids], "token_types": vocabulary.kinds()}
    others["token_merges"] = [pair if isinstance(pair, str) else " ".join(pair) for pair in merges]
    for name, value in (settings | others).items():
        getattr(writer, f"add_{name}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    for name, weight in weights.items():
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    vocabulary = Vocabulary(job["marks"], [*job["scripts"]])
    scripts = {cue: vocabulary.tokens_of(text) for cue, text in job["scripts"].items()}
    cue_ids = {cue: vocabulary.ids[cue] for cue in scripts if cue}
    weights = _weights(len(vocabulary.ids), scripts, cue_ids)
    _write_mlx(folder / "mlx", job, vocabulary, weights)
    _write_gguf(folder / "model.gguf", job, vocabulary, weights)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
