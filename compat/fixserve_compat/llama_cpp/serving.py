"""Provides tiny GGUF models, and starts llama-cpp-python's server or library on one of them."""

import subprocess
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any

from fixserve_compat import Lab, LiveServer
from fixserve_compat.llama_cpp import smollm, tiny, tiny_embedding, tiny_vision

# A float32 cache keeps rounding from changing a random model's choice when batches differ.
OPTIONS = {
    "n_ctx": 2048,
    "n_threads": 1,
    "n_threads_batch": 1,
    "type_k": 0,
    "type_v": 0,
    "logits_all": False,
    "verbose": False,
}


def tiny_gguf(kind: str) -> str:
    """Return the path of a tiny model with SmolLM2's tokenizer.

    The kinds are "dense", "sliding", "hybrid" (LFM2) and "deltanet" (Qwen3.5). "mtp" is Qwen3.5
    with the layer that drafts, and "mmproj" a projector for images. "encoder", "mean-pooled" and
    "last-pooled" are for embeddings.
    """
    if kind in ("encoder", "mean-pooled", "last-pooled"):
        return str(written("tiny-embedding-gguf", tiny_embedding) / f"{kind}.gguf")
    if kind in ("mtp", "mmproj"):
        return str(written("tiny-vision-gguf", tiny_vision) / f"{kind}.gguf")
    return str(written("tiny-gguf", tiny) / f"{kind}.gguf")


def smollm_gguf() -> str:
    return str(written("smollm-gguf", smollm) / "smollm2.gguf")


def writing_python() -> str:
    """Return a Python that has the packages for writing GGUF files."""
    from fixserve_compat.installs.environments import install

    return install("gguf-writer", pip=("gguf>=0.18", "huggingface-hub", "safetensors"))


def written(name: str, script: ModuleType) -> Path:
    """Return the cached folder that `script` writes its models to."""
    from fixserve_compat.installs.store import cached

    source = Path(script.__file__ or "")

    def build(folder: Path) -> None:
        done = subprocess.run([writing_python(), source, folder], capture_output=True, text=True)
        if done.returncode != 0:
            raise RuntimeError(f"cannot write the GGUF models:\n{done.stderr[-600:]}")

    return cached(name, source.read_text() + Path(tiny.__file__).read_text(), build)


def as_flags(options: dict[str, Any]) -> list[object]:
    """Return the library's options as flags of the server."""
    flags: list[object] = []
    for name, value in options.items():
        flags += [f"--{name}", value]
    return flags


def serve(
    lab: Lab, *flags: object, kind: str = "dense", model: str = "", **options: Any
) -> AbstractContextManager[LiveServer]:
    where = ("--host", "127.0.0.1", "--model", model or tiny_gguf(kind))
    options.setdefault("ready", "/docs")
    return lab.serve(*where, *as_flags(OPTIONS), *flags, **options)


def load(path: str, **options: Any) -> Any:
    """Load a model with the usual options. This runs in the upstream's Python."""
    from llama_cpp import Llama

    return Llama(path, **(OPTIONS | options))
