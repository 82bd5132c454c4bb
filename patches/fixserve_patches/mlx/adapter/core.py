"""MLX, and the types that both servers take from it. Importing this does not import MLX."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from fixserve.upstream import LazyModule

if TYPE_CHECKING:
    from mlx import core

    mx = core
    Array = core.array
else:
    mx = LazyModule("mlx.core")
    Array = object

# A KV cache has a layer, of any class, for each of the model's layers.
Cache = list[Any]
Sampler = Callable[[Array], Array]
Processor = Callable[[Array, Array], Array]
Processors = list[Processor] | None


class Model(Protocol):
    layers: Sequence[object]

    def __call__(self, inputs: Array, cache: Cache) -> Array: ...
    def parameters(self) -> dict[str, object]: ...


class Tokenizer(Protocol):
    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]: ...
    def decode(self, tokens: list[int]) -> str: ...
    def apply_chat_template(self, messages: object, **options: object) -> str: ...


class Generated(Protocol):
    """A token that a batch has generated for one of its rows."""

    uid: int
    token: int
    logprobs: Array
    finish_reason: str | None


# What a step of a BatchGenerator returns. With stages, the progress of its prompts comes first.
BatchStep = list[Generated] | tuple[list[Any], list[Generated]]


def generated_in(step: BatchStep) -> list[Generated]:
    """Return the tokens that a step of a BatchGenerator has generated."""
    return step[1] if isinstance(step, tuple) else step


def as_list(tokens: Any) -> list[int]:
    """Return an array or a sequence of token ids as a new list."""
    return list(tokens.tolist() if hasattr(tokens, "tolist") else tokens)


def is_a_rank() -> bool:
    """Return whether this process was started as one of several that share a model."""
    return "MLX_RANK" in os.environ or is_an_mpi_rank(os.environ)


def is_an_mpi_rank(variables: Mapping[str, str]) -> bool:
    """Return whether the environment is that of one of several MPI ranks.

    `mlx.launch --backend mpi` sets no MLX_RANK, and MPI cannot take a restarted rank back.
    """
    return any(variables.get(name, "1") != "1" for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"))
