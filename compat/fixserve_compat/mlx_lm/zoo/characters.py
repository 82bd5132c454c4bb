"""Writes a tokenizer with a token for each character, so that a reply encodes to its own ids."""

import json
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from fixserve_compat.mlx_lm.zoo.shrinking import VOCABULARY

_SPECIAL = ("<|pad|>", "<|im_start|>", "<|im_end|>")
# It lies past the model's vocabulary, so no reply ends early.
_END = "<|end|>"
# A chat begins with its own text, so that two chats share no cached token.
_TEMPLATE = (
    "{% for message in messages %}"
    "{% if not loop.first %}<|im_start|>{{ message.role }}\n{% endif %}"
    "{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tokenizer(folder: Path, special: Sequence[str] = (), **settings: Any) -> dict[str, int]:
    """Write the tokenizer, and return its ids. `settings` go into tokenizer_config.json."""
    tokenizers = import_module("tokenizers")
    letters = ("\n", *map(chr, range(32, 127)), *map(chr, range(0x3B1, 0x3E0)))
    tokens = [*_SPECIAL, *special, *letters][:VOCABULARY]
    tokens.append(_END)
    ids = {token: number for number, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens([*_SPECIAL, *special, _END])
    tokenizer.save(str(folder / "tokenizer.json"))
    usual = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": _END,
        "pad_token": _SPECIAL[0],
        "chat_template": _TEMPLATE,
        "clean_up_tokenization_spaces": False,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    return ids
