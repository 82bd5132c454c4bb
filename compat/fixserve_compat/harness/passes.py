"""Logs each pass of the real server's model, and can make passes as slow as a large model's."""

import re
import time
from importlib import import_module
from typing import Any

DENSE = "mlx_lm.models.llama:Model"
_LINE = re.compile(r"a pass over (\d+) rows of (\d+) tokens;")


def inject(
    model_class: str, each_pass: float = 0, each_token: float = 0, each_draft: float = 0
) -> None:
    """Prepare a server whose model is of this class, given as `module:name`.

    The other arguments add seconds: to any pass, for each of its tokens, and to a pass over up to
    32 tokens but more than one.
    """
    module, _, name = model_class.partition(":")
    model: Any = getattr(import_module(module), name)
    forward = model.__call__

    def logged(self: Any, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        rows, tokens = inputs.shape
        print(f"a pass over {rows} rows of {tokens} tokens;", flush=True)
        time.sleep(each_pass + rows * tokens * each_token + (each_draft if 1 < tokens <= 32 else 0))
        return forward(self, inputs, *args, **kwargs)

    model.__call__ = logged


def inject_into_llama_cpp(each_pass: float) -> None:
    """Prepare llama-cpp-python's server in the same way."""
    context: Any = import_module("llama_cpp._internals").LlamaContext
    decode = context.decode

    def logged(self: Any, batch: Any) -> None:
        print(f"a pass over 1 rows of {batch.batch.n_tokens} tokens;", flush=True)
        time.sleep(each_pass)
        decode(self, batch)

    context.decode = logged


def passes_in(log: str) -> list[int]:
    """Return the number of tokens that each pass in a server's log has read."""
    return [int(rows) * int(tokens) for rows, tokens in _LINE.findall(log)]
