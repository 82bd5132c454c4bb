"""The stages of a request in mlx-lm's server, from its handler to its generation thread."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from queue import Queue
from threading import Thread
from typing import Any, NamedTuple

from fixserve import Proceed
from fixserve.host.settings import DEFAULT_MODEL
from fixserve.seam import Stage, WrapStage
from fixserve.upstream import Attribute, Namespace
from fixserve_patches.mlx.adapter.core import Model, Tokenizer
from fixserve_patches.mlx_lm.adapter import types
from fixserve_patches.mlx_lm.adapter.state import ModelState, Submission, model_state, submission_of
from fixserve_patches.mlx_lm.adapter.upstream import (
    HANDLER,
    ONE_STAGE,
    RESPONSE_GENERATOR,
    SERVER,
    STAGED,
)
from fixserve_patches.shared.checkpoints.recording import Recording
from fixserve_patches.shared.constraints.guide import Guide

_PROVIDER = SERVER / "ModelProvider"


class PrefillStart(NamedTuple):
    """Notes when the prefill of a packed prompt began, and how many of its tokens were cached."""

    prompt: bytes
    cached: int
    time: float


@dataclass
class Job:
    """One attempt at the request that the generation thread is setting up."""

    server: types.ResponseGenerator
    tokenizer: Tokenizer
    request: types.CompletionRequest
    arguments: types.GenerationArguments
    # This is empty until the request has been tokenized.
    prompt: list[int] = field(default_factory=list)
    # Whether it takes nothing from the store of prompt caches.
    cold: bool = False
    # Whether the last attempt gave corrupt output, so that the states it started from must go.
    was_corrupt: bool = False
    # The checkpoints that its prefill is to take.
    recording: Recording | None = None
    # Whether it starts from a checkpoint.
    is_resumed: bool = False
    prefill_start: PrefillStart | None = None
    thinking_budget: int | None = None
    # Whether its messages have breaks in the spellings of control tokens.
    has_breaks: bool = False
    # Holds the reply to its grammar.
    guide: Guide | None = None
    # Tells the client how many of the prompt's tokens have been read.
    report_progress: Callable[[int, int], object] = lambda done, total: None
    # Raises if a token is corrupt. `uid` is that of its row, or None on the single path.
    check_response: Callable[[types.Response, int | None], object] = lambda response, uid: None

    @property
    def provider(self) -> types.ModelProvider:
        return self.server.model_provider

    @property
    def submission(self) -> Submission:
        return submission_of(self.arguments)

    @property
    def model_state(self) -> ModelState:
        return model_state(self.provider.model)


_latest_job: ContextVar[Job | None] = ContextVar("fixserve_job", default=None)


def current_job() -> Job | None:
    """Return the generation thread's latest job, or None in any other thread.

    That thread takes up one request at a time.
    """
    return _latest_job.get()


def models_in(provider: types.ModelProvider) -> list[Model]:
    """Return the loaded model, and its draft model if it has one."""
    return [model for model in (provider.model, provider.draft_model) if model is not None]


def name_in(provider: types.ModelProvider) -> str:
    """Return the name of the loaded model."""
    name = provider.model_key[0] if provider.model_key else DEFAULT_MODEL
    if name == DEFAULT_MODEL:
        return provider.cli_args.model or ""
    return name


def names_in(provider: types.ModelProvider) -> list[str | None]:
    """Return the names of the loaded model, its adapter and its draft model."""
    model, adapter, draft = provider.model_key or (None, None, None)
    # Older releases do not spell out what the command line has set.
    if not adapter:
        adapter = provider.cli_args.adapter_path if model == DEFAULT_MODEL else None
    if draft == DEFAULT_MODEL:
        draft = provider.cli_args.draft_model
    return [name_in(provider), adapter, draft]


def _tokenize(proceed: Proceed[Any], server: types.ResponseGenerator, /, **given: Any) -> object:
    """Start a job, and run the three stages around the server's tokenizing."""
    job = Job(server, given["tokenizer"], given["request"], given["args"])
    _latest_job.set(job)
    for step in taken_up.steps:
        step(job)
    try:
        result = proceed(request=job.request)
    except Exception as error:
        for explain in not_tokenized.steps:
            explain(job, error)
        raise
    job.prompt = result[0] if isinstance(result, tuple) else result
    for step in tokenized.steps:
        step(job)
    return result


_JOB_SEAMS = (
    RESPONSE_GENERATOR.wrap("_tokenize", _tokenize, "tokenizer request args"),
    *RESPONSE_GENERATOR.seams_of(types.ResponseGenerator),
    *_PROVIDER.seams_of(types.ModelProvider),
    *(SERVER / "CompletionRequest").seams_of(types.CompletionRequest),
    *(SERVER / "GenerationArguments").seams_of(types.GenerationArguments),
)

is_stopping: Attribute[bool] = RESPONSE_GENERATOR.attribute("_stop")
queue_of: Attribute[Queue[object]] = RESPONSE_GENERATOR.attribute("requests")
thread_of: Attribute[Thread] = RESPONSE_GENERATOR.attribute("_generation_thread")
# Whether the client of a context is done with the reply.
has_left: Attribute[bool] = SERVER.attribute("GenerationContext._should_stop")
add_cors_headers: Attribute[Callable[[], None]] = HANDLER.attribute("_set_cors_headers")
LIFECYCLE = (
    is_stopping,
    thread_of,
    has_left,
    add_cors_headers,
    SERVER.seam("GenerationContext.stop"),
)

# As the server starts.
listening = SERVER.stage("_run_http_server")
generation_loop = RESPONSE_GENERATOR.stage("_generate")
loading_default = _PROVIDER.on(">=0.31.3").stage("load_default")

# In a request's handler thread.
handling = HANDLER.stage("handle_completion")
submitting = RESPONSE_GENERATOR.stage("generate", "request generation_args")
# This builds the body of a whole reply, or of each chunk of a stream.
wording = HANDLER.stage(
    "generate_response",
    "text finish_reason * token_logprobs top_tokens tokens tool_calls reasoning_text",
)

# In the generation thread, in the order in which a request comes to them.
receiving = RESPONSE_GENERATOR.stage("_next_request", "timeout")
loading = WrapStage(
    _PROVIDER.seam("load", "model_path adapter_path draft_model_path"),
    needs=_PROVIDER.seams_of(types.ModelProvider),
)
serving_alone = RESPONSE_GENERATOR.stage("_serve_single", "request")
taken_up: Stage[Callable[[Job], None]] = Stage(*_JOB_SEAMS)
rendering = Namespace("mlx_lm.tokenizer_utils:TokenizerWrapper").stage("apply_chat_template")
not_tokenized: Stage[Callable[[Job, Exception], None]] = Stage(*_JOB_SEAMS)
tokenized: Stage[Callable[[Job], None]] = Stage(*_JOB_SEAMS)
making_sampler = SERVER.stage("_make_sampler", "args tokenizer")
making_processors = SERVER.stage("_make_logits_processors", "args")
listing_top_logprobs = WrapStage(
    SERVER.on(ONE_STAGE).seam("_format_top_logprobs", "logprobs top_logprobs"),
    SERVER.on(STAGED).seam("_format_top_logprobs", "logprobs"),
)

# A fix that only reads `current_job`, or the job of an entry, adds this step so that there is one.
with_job = taken_up(lambda job: None)
