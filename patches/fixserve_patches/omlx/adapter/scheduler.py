"""The stages of oMLX's scheduler, which reads prompts itself and decodes with mlx-lm."""

from collections import deque
from contextlib import suppress
from typing import Any, Protocol

from fixserve import Namespace
from fixserve.upstream import LazyModule
from fixserve_patches.mlx.adapter.core import mx
from fixserve_patches.mlx.prefill import cut_embeddings

MODULE = Namespace("omlx.scheduler")
_SCHEDULER = MODULE / "Scheduler"
_REQUEST = Namespace("omlx.request:Request")
_module: Any = LazyModule(MODULE.path)


class Request(Protocol):
    """A request, from its arrival to the end of its reply."""

    request_id: str
    sampling_params: object
    prompt_token_ids: list[int]
    # The embeddings of a prompt with images, until the reply's first token.
    vlm_inputs_embeds: object
    # The tokens to read, if the prompt is read sparsely.
    specprefill_indices: object

    def is_finished(self) -> bool: ...


class InterleavedPrefill(Protocol):
    """A prompt that is read one step at a time, between the steps of the running replies."""

    request: Request


class Output(Protocol):
    """Holds what one step has added to one reply."""

    request_id: str
    new_token_ids: list[int]
    finished: bool


class StepOutput(Protocol):
    """The result of one step of the scheduler."""

    outputs: list[Output]


class Scheduler(Protocol):
    """The scheduler of one model."""

    model: object
    config: Any
    batch_generator: Any
    requests: dict[str, Request]
    waiting: deque[Request]
    running: dict[str, Request]

    def add_request(self, request: Request) -> None: ...
    def abort_request(self, request_id: str) -> bool: ...
    def _do_abort_request(self, request_id: str) -> bool: ...
    def _cleanup_specprefill(self, request_id: str) -> None: ...
    def _ensure_batch_generator(self, sampling_params: object) -> None: ...


# These are in the order in which a request comes to them.
adding = _SCHEDULER.stage("add_request", "request")
stepping = _SCHEDULER.stage("step")
# This starts waiting requests. It returns them, and the outputs of those that it rejects.
scheduling = _SCHEDULER.stage("_schedule_waiting")
# This runs before each prefill, however the prompt is read. It returns a sampler and processors.
preparing_to_sample = _SCHEDULER.stage("_build_sampler_and_processors", "sampling_params request")
making_penalties = MODULE.stage("make_logits_processors")
# A sparse prefill passes the positions of its tokens here, for each layer.
mapping_positions = Namespace("omlx.patches.specprefill:_PositionMappedRoPE").stage(
    "__init__", "original_rope all_positions"
)
prefilling = _SCHEDULER.stage("_do_external_prefill", "request")
# This runs after any sparse prefill, and before an interleaved one.
preparing_to_stop = _SCHEDULER.stage("_build_state_machine")
interleaving = _SCHEDULER.on(">=0.3.9").stage("_step_prefill_chunk", "state")
# This turns a step's tokens into outputs. It returns those, and the ids of the finished requests.
responding = _SCHEDULER.stage("_process_batch_responses")

PROMPT = _REQUEST.seams("prompt_token_ids")
RECOVERY = (
    *_REQUEST.seams_of(Request),
    *_REQUEST.seams("is_finished output_token_ids"),
    *_SCHEDULER.seams_of(Scheduler),
    *_SCHEDULER.seams("abort_request _do_abort_request"),
    *_SCHEDULER.seams("_cleanup_specprefill _ensure_batch_generator"),
    *MODULE.seams("_advance_vlm_extra _slice_vlm_extra RequestOutput SchedulerOutput"),
    *Namespace("mlx_lm.generate:BatchGenerator").seams("_uid_count"),
)


def cut_inputs(options: dict[str, Any], start: int, end: int) -> dict[str, Any]:
    """Return the arguments of a model's call for a part of its tokens, as the app cuts them."""
    cut = cut_embeddings(options, start, end)
    if extra := options.get("vlm_extra_kwargs"):
        rest = _module._advance_vlm_extra(extra, start)
        cut["vlm_extra_kwargs"] = _module._slice_vlm_extra(rest, end - start)
    return cut


def is_own_error(error: Exception) -> bool:
    """Return whether the app has raised this itself, as its memory guard does."""
    return type(error).__module__.startswith("omlx.")


def drafts_outside_the_batch(owner: Scheduler) -> bool:
    """Return whether a reply runs in the loop for a vision model's draft, as later versions can."""
    return bool(getattr(owner, "_vlm_mtp_active", None))


def state_of(request: Request) -> dict[str, Any]:
    """Return the fields of a request that the scheduler has not yet seen."""
    return dict(vars(request))


def discard(owner: Scheduler, request: Request) -> None:
    """Free all that a request holds, without a word to its client. Its cache is not stored."""
    owner._cleanup_specprefill(request.request_id)
    owner._do_abort_request(request.request_id)


def put_back(owner: Scheduler, request: Request, first_state: dict[str, Any]) -> None:
    """Have a discarded request wait as it arrived, where the app can abort it or fail it.

    It has to be added again before it is scheduled.
    """
    vars(request).clear()
    vars(request).update(first_state, output_token_ids=[])
    owner.requests[request.request_id] = request
    owner.waiting.appendleft(request)


def drop_batch(owner: Scheduler) -> int:
    """Let go of a batch that has failed, and return the uid that its next sequence was to get."""
    generator = owner.batch_generator
    if generator is None:
        return 0
    owner.batch_generator = None
    with suppress(RuntimeError):  # what is left of the failed step may fail again
        mx.synchronize(getattr(generator, "stream", None))
    return int(generator._uid_count)


def make_batch(owner: Scheduler, request: Request, next_uid: int) -> None:
    """Make an empty batch whose uids go on from those of the last one.

    The app removes a uid only once its cache is stored, and must not hit a new sequence then.
    """
    owner._ensure_batch_generator(request.sampling_params)
    owner.batch_generator._uid_count = next_uid


def error_output(request: Request, message: str) -> Output:
    """Return the output that ends a reply with an error."""
    output: Output = _module.RequestOutput(
        request_id=request.request_id, finished=True, finish_reason="error", error=message
    )
    return output


def step_output(outputs: list[Output]) -> StepOutput:
    """Return the result of a step that has these outputs."""
    output: StepOutput = _module.SchedulerOutput(outputs=outputs, has_work=True)
    return output
