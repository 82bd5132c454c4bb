"""mlx-vlm's classes, as far as the fixes use them."""

from queue import Queue
from typing import Any, Protocol

from fixserve_patches.mlx.adapter.core import Array, Cache, Sampler, Tokenizer


class Batch(Protocol):
    """A batch of prompts or of replies, in a release with stages."""

    uids: list[int]
    prefill_step_size: int | None
    sampler: Sampler
    greedy_sampling: bool
    compute_logprobs: bool
    top_logprobs_k: int
    _prompt_kwargs: dict[str, Any]
    _apc_meta: list[dict[str, Any] | None]
    _token_context: list[list[int]]
    _next_lps: Array
    _next_top_idx: Array
    _next_top_lp: Array

    def __len__(self) -> int: ...


class OneStageBatch(Protocol):
    """The batch of a release before 0.5."""

    uids: list[int]
    cache: Cache

    def filter(self, keep: list[int]) -> None: ...


class BatchGenerator(Protocol):
    """The generator that runs many sequences at once.

    Only releases with stages have the private names, and only the others have `active_batch`.
    """

    model: Any
    tokenizer: Tokenizer
    sampler: Sampler
    prefill_batch_size: int
    prefill_step_size: int | None
    compute_logprobs: bool
    top_logprobs_k: int
    unprocessed_prompts: list[tuple[Any, ...]]
    active_batch: OneStageBatch | None
    _prompt_batch: Batch | None
    _generation_batch: Batch

    def remove(self, uid: int) -> object: ...


class GenerationArguments(Protocol):
    """The settings of a request, as the server passes them to its generation thread."""

    max_tokens: int
    seed: int | None
    logprobs: bool


class ResponseGenerator(Protocol):
    """The owner of the generation thread."""

    model: Any
    draft_model: object
    top_logprobs_k: int
    model_path: str
    adapter_path: str | None
    apc_manager: Any
    requests: Queue[object]

    def wait_until_ready(self) -> None: ...
