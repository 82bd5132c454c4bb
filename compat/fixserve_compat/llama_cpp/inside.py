"""Functions that run inside llama-cpp-python's process."""

import os
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

from fixserve_compat.llama_cpp.serving import load

ARMED = "armed"
_DECODED = "decoded"
_LARGEST_BATCH_THAT_FITS = 64


def greedy(llama: Any, prompt: list[int], count: int = 6) -> list[int]:
    return list(islice(llama.generate(prompt, temp=0.0), count))


def cold(llama: Any, prompt: list[int], count: int = 6) -> list[int]:
    """From an empty context, through nothing that fixserve wraps."""
    import numpy as np

    native = import_module("llama_cpp.llama_cpp")
    llama._ctx.kv_cache_clear()
    tokens, done = list(prompt), 0
    for _ in range(count):
        while done < len(tokens):
            batch = tokens[done : done + llama.n_batch]
            llama._batch.set_batch(batch=batch, n_past=done, logits_all=False)
            if native.llama_decode(llama._ctx.ctx, llama._batch.batch) != 0:
                raise RuntimeError("the cold run failed")
            done += len(batch)
        logits = np.ctypeslib.as_array(llama._ctx.get_logits_ith(-1), (llama.n_vocab(),))
        tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :]


def chat_tokens(llama: Any, messages: list[Any]) -> list[int]:
    formats = import_module("llama_cpp.llama_chat_format")
    template = llama.metadata["tokenizer.chat_template"]
    text = formats.Jinja2ChatFormatter(template, "", "")(messages=messages).prompt
    return list(llama.tokenize(text.encode(), add_bos=False, special=True))


def cold_chats(path: str, conversations: list[Any], count: int) -> list[list[Any]]:
    llama = load(path)
    prompts = [chat_tokens(llama, messages) for messages in conversations]
    texts = (llama.detokenize(cold(llama, prompt, count)) for prompt in prompts)
    return [prompts, [text.decode(errors="ignore") for text in texts]]


def count_prompt_tokens() -> None:
    """Have the size of each batch noted, for `prompt_tokens_decoded`."""
    native = import_module("llama_cpp.llama_cpp")
    decode = native.llama_decode

    def counting(context: Any, batch: Any) -> Any:
        with open(_DECODED, "a") as sizes:
            print(batch.n_tokens, file=sizes)
        return decode(context, batch)

    native.llama_decode = counting  # type: ignore[attr-defined]


def prompt_tokens_decoded(folder: Path) -> int:
    """For use outside the process. A batch of one token is taken for a generated one."""
    return sum(size for size in map(int, (folder / _DECODED).read_text().split()) if size > 1)


def inject(fault: str) -> None:
    """While the file `armed` exists, `llama_decode` does its work and then reports a failure."""
    native = import_module("llama_cpp.llama_cpp")
    decode = native.llama_decode

    def faulty(context: Any, batch: Any) -> Any:
        code = decode(context, batch)
        if os.path.exists(ARMED):
            if fault == "large batches":
                return -2 if batch.n_tokens > _LARGEST_BATCH_THAT_FITS else code
            if batch.pos[batch.n_tokens - 1] >= int(fault):
                return -3
        return code

    native.llama_decode = faulty  # type: ignore[attr-defined]


def fail_once() -> None:
    """The file `armed` holds how many calls of `llama_decode` succeed before one fails.

    That one does its work, reports a failure, and removes the file.
    """
    native = import_module("llama_cpp.llama_cpp")
    decode = native.llama_decode
    armed = Path(ARMED)

    def faulty(context: Any, batch: Any) -> Any:
        code = decode(context, batch)
        if not armed.exists():
            return code
        if remaining := int(armed.read_text()):
            armed.write_text(str(remaining - 1))
            return code
        armed.unlink()
        return -3

    native.llama_decode = faulty  # type: ignore[attr-defined]


def trained_context(path: str) -> int:
    """Return the context that a GGUF says it was trained for, or 0. No weights are loaded."""
    from llama_cpp import Llama

    metadata = Llama(path, vocab_only=True, verbose=False).metadata
    return int(metadata.get(f"{metadata['general.architecture']}.context_length", 0))
