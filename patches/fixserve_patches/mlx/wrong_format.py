"""Refuses a model that is meant for llama.cpp, before an MLX server fails on it."""

import os
import shlex

from fixserve import FixserveError


def refuse_a_gguf(model: str) -> None:
    """Raise FixserveError if `--model` names a GGUF file, or a repository of them."""
    name = model.lower()
    is_a_repository = name.partition(":")[0].endswith("-gguf") and not os.path.exists(model)
    if name.endswith(".gguf") or is_a_repository:
        flag = "-hf" if is_a_repository else "-m"
        raise FixserveError(
            f"{model!r} is a GGUF, which the MLX servers cannot load. Serve it with llama.cpp: "
            f"fixserve llama-server {flag} {shlex.quote(model)}"
        )
