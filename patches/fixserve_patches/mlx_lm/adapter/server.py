"""The stages of a request in mlx-lm's server, from its handler to its generation thread."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from queue import Queue
from threading import Thread
from typing import Any

from fixserve import Proceed, ServerFacts
from fixserve.host.settings import DEFAULT_MODEL
from fixserve.protocol.events import Usage
from fixserve.seam import Stage, WrapStage
from fixserve.upstream import Attribute
from fixserve_patches.mlx.adapter.core import Tokenizer
from fixserve_patches.mlx_lm.adapter import types
from fixserve_patches.mlx_lm.adapter.upstream import (
    HANDLER,
    ONE_STAGE,
    RESPONSE_GENERATOR,
    SERVER,
    STAGED,
)
from fixserve_patches.shared.checkpoints.recording import Recording

_PROVIDER = SERVER / "ModelProvider"


@dataclass
class Submission:
    """What a handler attaches to a request's arguments. Other ranks are sent a copy.

    `has_limit` says whether the request limits its reply, and `counts_only` that it wants none.
    """

    checked_with: ServerFacts | None
    usage: Usage
    has_limit: bool = True
    counts_only: bool = False
    # Whether its state may be written to disk.
    may_be_saved: bool = False
    # Its entry in the journal.
    number: int | None = None


@dataclass
class Job:
    """The request that the generation thread is setting up, with the state that fixes share.

    A `cold` one takes nothing from the store of prompt caches. If its last attempt
    `was_corrupt`, the states that it started from are discarded.
    """

    server: types.ResponseGenerator
    tokenizer: Tokenizer
    request: types.CompletionRequest
    arguments: types.GenerationArguments
    prompt: list[int] = field(default_factory=list)
    cold: bool = False
    was_corrupt: bool = False
    recording: Recording | None = None
    is_resumed: bool = False
    report_progress: Callable[[int, int], object] = lambda done, total: None
    check_response: Callable[[types.Response, int | None], object] = lambda response, uid: None

    @property
    def provider(self) -> types.ModelProvider:
        return self.server.model_provider

    @property
    def submission(self) -> Submission | None:
        found: Submission | None = getattr(self.arguments, "fixserve_submission", None)
        return found


_job: ContextVar[Job | None] = ContextVar("fixserve_job", default=None)
# The latest one in the generation thread, which takes up one at a time. None in other threads.
current_job = _job.get


def name_in(provider: types.ModelProvider) -> str:
    """Of the loaded model."""
    name = provider.model_key[0] if provider.model_key else DEFAULT_MODEL
    return provider.cli_args.model or "" if name == DEFAULT_MODEL else name


def names_in(provider: types.ModelProvider) -> list[str | None]:
    """Of the loaded model, its adapter and its draft. Older releases leave defaults unsaid."""
    model, adapter, draft = provider.model_key or (None, None, None)
    flags = provider.cli_args
    adapter = adapter or (flags.adapter_path if model == DEFAULT_MODEL else None)
    return [name_in(provider), adapter, flags.draft_model if draft == DEFAULT_MODEL else draft]


def _tokenize(proceed: Proceed[Any], server: types.ResponseGenerator, /, **given: Any) -> object:
    _job.set(job := Job(server, given["tokenizer"], given["request"], given["args"]))
    for step in taken_up.steps:
        step(job)
    try:
        result = proceed()
    except Exception as error:
        for explain in not_tokenized.steps:
            explain(job, error)
        raise
    job.prompt = result[0] if isinstance(result, tuple) else result
    for step in tokenized.steps:
        step(job)
    return result


JOBS = (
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

listening = SERVER.stage("_run_http_server")
# In the order in which a request comes to them. The first two are in its handler's thread.
handling = HANDLER.stage("handle_completion", order="graceful-decode abandoned-requests")
submitting = RESPONSE_GENERATOR.stage(
    "generate",
    "request generation_args",
    order="""model-names constraints joinable-streams tool-calls messages-api stop-strings
    own-top-logprobs abandoned-requests graceful-decode additive-penalties memory-budget""",
)
generation_loop = RESPONSE_GENERATOR.stage("_generate", order="disk-cache graceful-decode")
receiving = RESPONSE_GENERATOR.stage("_next_request", "timeout", order="disk-cache graceful-decode")
loading = WrapStage(
    _PROVIDER.seam("load", "model_path adapter_path draft_model_path"),
    order="""disk-cache checkpoint-rescue memory-budget batch-probe model-swap untrusted-code
    default-adapter""",
    needs=_PROVIDER.seams_of(types.ModelProvider),
)
loading_default = _PROVIDER.on(">=0.31.3").stage(
    "load_default", order="graceful-decode failed-start"
)
serving_alone = RESPONSE_GENERATOR.stage(
    "_serve_single", "request", order="fresh-randomness draft-cache-key"
)
taken_up: Stage[Callable[[Job], None]] = Stage(*JOBS)
not_tokenized: Stage[Callable[[Job, Exception], None]] = Stage(*JOBS)
tokenized: Stage[Callable[[Job], None]] = Stage(
    *JOBS, order="request-checks context-limit memory-budget constraints"
)
# For a fix that only reads `current_job`, or the job of an entry.
with_job = taken_up(lambda job: None)
making_sampler = SERVER.stage("_make_sampler", "args tokenizer")
making_processors = SERVER.stage(
    "_make_logits_processors", "args", order="graceful-decode constraints additive-penalties"
)
listing_top_logprobs = WrapStage(
    SERVER.on(ONE_STAGE).seam("_format_top_logprobs", "logprobs top_logprobs"),
    SERVER.on(STAGED).seam("_format_top_logprobs", "logprobs"),
    order="constraints own-top-logprobs",
)
# In the handler's thread, for a whole reply or for each chunk.
wording = HANDLER.stage(
    "generate_response",
    "text finish_reason * token_logprobs top_tokens tokens tool_calls reasoning_text",
    order="tool-calls joinable-streams own-top-logprobs",
)
