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
    """Return the greedy tokens from an empty context, through nothing that fixserve wraps."""
    import numpy as np

    native = import_module("llama_cpp.llama_cpp")
    llama._ctx.kv_cache_clear()
    tokens = list(prompt)
    done = 0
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
    """Return the tokens of each chat's prompt, and the text of each chat's cold run."""
    llama = load(path)
    prompts = [chat_tokens(llama, messages) for messages in conversations]
    texts = (llama.detokenize(cold(llama, prompt, count)) for prompt in prompts)
    return [prompts, [text.decode(errors="ignore") for text in texts]]


def count_prompt_tokens() -> None:
    """Log the size of each decoded batch to a file, for `prompt_tokens_decoded`."""
    native = import_module("llama_cpp.llama_cpp")
    decode = native.llama_decode

    def counting(context: Any, batch: Any) -> Any:
        with open(_DECODED, "a") as sizes:
            print(batch.n_tokens, file=sizes)
        return decode(context, batch)

    native.llama_decode = counting  # type: ignore[attr-defined]


def prompt_tokens_decoded(folder: Path) -> int:
    """Return how many prompt tokens the server in `folder` has decoded.

    This runs outside the server. A batch of one token is taken for a generated one.
    """
    sizes = map(int, (folder / _DECODED).read_text().split())
    return sum(size for size in sizes if size > 1)


def inject(fault: str) -> None:
    """Make `llama_decode` do its work and then report a failure, while the file `armed` exists.

    `fault` is "large batches", or the position from which it fails.
    """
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
    """Make one call of `llama_decode` do its work and then report a failure.

    The file `armed` holds how many calls succeed before that one, which removes the file.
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
