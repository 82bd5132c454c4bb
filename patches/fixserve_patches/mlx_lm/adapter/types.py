"""mlx-lm's classes, as far as the fixes use them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from fixserve_patches.mlx.adapter import core

T = TypeVar("T")


class Flags(Protocol):
    """The server's command line."""

    model: str | None
    draft_model: str | None
    adapter_path: str | None
    trust_remote_code: bool
    chat_template_args: dict[str, object]
    max_tokens: int


class ModelProvider(Protocol):
    cli_args: Flags
    model: core.Model | None
    draft_model: core.Model | None
    model_key: tuple[str, str | None, str | None] | None
    tokenizer: core.Tokenizer
    is_batchable: bool
    is_distributed: bool


class CompletionRequest(Protocol):
    request_type: str
    messages: list[dict[str, Any]]
    tools: object


class ModelDescription(Protocol):
    model: str
    adapter: str | None


class SamplingArguments(Protocol):
    temperature: float


class GenerationArguments(Protocol):
    model: ModelDescription
    sampling: SamplingArguments
    max_tokens: int
    stop_words: list[str]
    logprobs: bool
    seed: int | None
    top_logprobs: int
    chat_template_kwargs: dict[str, object] | None


class GenerationContext(Protocol):
    prompt: list[int]

    def stop(self) -> None: ...


class Response(Protocol):
    text: str
    finish_reason: str | None
    token: int
    logprob: float
    top_tokens: Sequence[dict[str, Any]]


class ResponseQueue(Protocol):
    def put(self, item: object, /) -> None: ...


QueuedRequest = tuple[ResponseQueue, CompletionRequest, GenerationArguments]
Submitted = tuple[GenerationContext, Iterator[Response]]


class ResponseGenerator(Protocol):
    """The owner of the generation thread. `prompt_cache` is its store of prompt caches."""

    model_provider: ModelProvider
    prompt_cache: Any
    _is_distributed: bool
    _rank: int
    _share_request: Callable[[Any], Any]

    def _share_object(self, value: T) -> T: ...


class Handler(Protocol):
    """The handler of one HTTP request."""

    response_generator: ResponseGenerator


class Batch(Protocol):
    """A batch of prompts or of replies, in a release with stages."""

    model: core.Model
    uids: list[int]
    tokens: list[list[int]]
    prompt_cache: core.Cache
    samplers: list[core.Sampler | None]
    logits_processors: list[list[core.Processor] | None]
    _next_tokens: core.Array
    _next_logprobs: list[core.Array]


class OneStageBatch(Protocol):
    """The batch of a release without stages."""

    uids: list[int]
    cache: core.Cache
    tokens: list[core.Array]
    samplers: list[core.Sampler | None]

    def extend(self, other: "OneStageBatch") -> None: ...


class BatchGenerator(Protocol):
    """A generator of any release.

    Only releases with stages have the private names, and only the others have the last two.
    """

    model: core.Model
    prefill_step_size: int
    logits_processors: list[core.Processor]
    prefill_batch_size: int
    _unprocessed_sequences: Sequence[tuple[Any, ...]]
    _currently_processing: list[list[Any]]
    active_batch: OneStageBatch | None
    unprocessed_prompts: list[tuple[Any, ...]]
