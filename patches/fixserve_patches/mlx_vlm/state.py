"""The state that the fixes keep: of a request, of a model, of a batch generator and of the process.

Each kind is a dataclass with one accessor, and lives as long as the object that it is kept for.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fixserve import Exchange, attached
from fixserve.protocol.events import ToolCall
from fixserve.protocol.paths import Body
from fixserve_patches.mlx.adapter.core import Array, Generated, Processor, Processors, Sampler
from fixserve_patches.mlx.cache_arrays import Settler
from fixserve_patches.mlx_vlm.adapter.types import BatchGenerator, ResponseGenerator
from fixserve_patches.mlx_vlm.budget import ModelBudget
from fixserve_patches.mlx_vlm.stop_matcher import Stop, StopMatcher
from fixserve_patches.shared.constraints.plan import Plan
from fixserve_patches.shared.disk.cache_files import CacheFiles
from fixserve_patches.shared.pacing import Pace
from fixserve_patches.shared.sampling_defaults import Values


@dataclass
class RequestState:
    """Holds what the fixes know of a request while its route serves it."""

    # Whether the request's model is sure to drop any image.
    is_model_blind: bool = False
    # The processor's audio outputs that the server would leave out of its cache keys.
    unhashed_audio: dict[str, object] = field(default_factory=dict)
    # Whether the server was given fixserve's tool parser, and the parser that it would have used.
    is_tool_parser_replaced: bool = False
    own_tool_parser: Any = None
    has_response_template: bool = False
    # The pieces of calls for which a stream's text has a placeholder each, in order.
    call_pieces: deque[ToolCall] = field(default_factory=deque)
    template_variables: Body = field(default_factory=dict)
    thinking_budget: int | None = None
    # The fix that wants a thought closed if it loops.
    loop_fix: str | None = None


def request_state(exchange: Exchange) -> RequestState:
    """Return the state of the request that this exchange serves."""
    return attached(exchange, "request", RequestState)


@dataclass
class GenerationState:
    """The part of a request's state that goes with it to the generation thread.

    That thread has no exchange. Besides, one request may generate several times, as for a summary.
    """

    # The grammar of a forced or strict tool call.
    grammar_plan: Plan | None = None
    # Whether it has a budget for thinking that a draft model would pass over.
    has_thinking_budget: bool = False
    # Whether the KV cache may be written to disk.
    may_be_saved: bool = False
    # The tokens that the client already has, through which a retry is steered.
    delivered: list[int] = field(default_factory=list)
    reads_ahead: bool = False


def generation_state(arguments: object) -> GenerationState:
    """Return the state that goes with the server's `GenerationArguments`, and with their copies."""
    return attached(arguments, "generation", GenerationState)


class BatchFlaws(NamedTuple):
    """Says why a model's answers change in a batch, and after a hit of the prompt cache, or ""."""

    in_a_batch: str = ""
    on_a_cache_hit: str = ""


class PrefillStart(NamedTuple):
    """Notes when the prefill of a prompt began, and how many of its tokens were cached."""

    prompt: bytes
    cached: int
    time: float


@dataclass
class ReadAhead:
    """A read-ahead that is running. Of its `tokens`, it found `cached` and has got to `read`."""

    pace: Pace
    is_alone: Callable[[], bool]
    # This is set once the server has taken the request up.
    cancel: Callable[[], object] | None = None
    tokens: list[int] = field(default_factory=list)
    cached: int = 0
    read: int = 0


@dataclass
class ModelState:
    """Holds what the fixes know of a loaded model."""

    # This is None until the model has been probed.
    batch_flaws: BatchFlaws | None = None
    budget: ModelBudget | None = None
    sampling_defaults: Values = field(default_factory=dict)
    # The disk cache's files, the model that makes empty caches for them, and the latest prefill.
    cache_files: CacheFiles | None = None
    language_model: object = None
    prefill_start: PrefillStart | None = None
    read_ahead: ReadAhead | None = None
    # The samplers that requests share, by their settings.
    samplers: dict[tuple[object, ...], Sampler] = field(default_factory=dict)
    # The settings of the running batch, in the releases that have only one.
    batch_settings: tuple[object, ...] = ()


def model_state(holder: object) -> ModelState:
    """Return the state of a model, from its response generator, language model or prompt cache."""
    return attached(holder, "model", ModelState)


def share_model_state(owner: ResponseGenerator) -> ModelState:
    """Return the state of a model that has just been loaded, and give it to all its holders.

    Most steps in the generation thread are passed only the language model or the prompt cache.
    """
    language_model = getattr(owner.model, "language_model", None)
    state = model_state(owner if language_model is None else language_model)
    for holder in (owner, owner.apc_manager):
        if holder is not None:
            attached(holder, "model", lambda: state)
    return state


@dataclass
class ProcessedSequence:
    """A sequence's logits processors, with its prompt and its output so far as `tokens`."""

    processors: list[Processor]
    tokens: Array


@dataclass
class BatchState:
    """Holds what the fixes know of a `BatchGenerator`, which a program may use by itself too."""

    # The generator's stops of several tokens, and a matcher for each sequence that has any stop.
    long_stops: list[Stop] = field(default_factory=list)
    stop_matchers: dict[int, StopMatcher] = field(default_factory=dict)
    # The responses of the latest step, which the matchers have already seen.
    matched_responses: list[Generated] = field(default_factory=list)
    # Whether the model's prompts may be padded. This is None until it is first asked.
    can_pad: bool | None = None
    # The prefill step that the generator had before the memory budget shrank it.
    usual_prefill_step: int | None = None
    # The pace of the prompts that are being read beside a reply.
    pace: Pace | None = None

    # Only the releases before 0.5 need the rest.
    shared_processors: Processors = None
    processed_sequences: dict[int, ProcessedSequence] = field(default_factory=dict)
    prefilling_uids: list[int] | None = None
    # The `id` of the latest `inputs_embeds`, and the sequence that each of its rows belongs to.
    embeddings_id: int | None = None
    embedded_uids: list[int] = field(default_factory=list)
    settler: Settler = field(default_factory=Settler)


def batch_state(generator: BatchGenerator) -> BatchState:
    """Return the state of a batch generator."""
    return attached(generator, "batch", BatchState)


class ModelAndAdapter(NamedTuple):
    model: str
    adapter: str | None


@dataclass
class ProcessState:
    """Holds what the fixes know of the server, whichever model it has loaded."""

    # The model of the command line, which the server reads once and forgets.
    default_model: str | None = None
    # The first model that was asked for, with the adapter if the command line named one.
    first_load: ModelAndAdapter | None = None
    # The models that have been loaded, and so are known to exist.
    loaded_before: set[str] = field(default_factory=set)
    # This stays False in a program that only imports the server, and loads models itself.
    server_loads_models: bool = False
    # A server without a batch holds this while it serves a request.
    one_at_a_time: asyncio.Lock = field(default_factory=asyncio.Lock)


PROCESS = ProcessState()
