"""The stages of a request in mlx-vlm's server, from its route to its generation thread."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module

import wrapt

from fixserve import ApiError, Exchange, Namespace, Request
from fixserve.protocol.paths import Body
from fixserve.seam import Stage, WrapStage
from fixserve.serving.asgi import ReadEdit
from fixserve.upstream import Attribute
from fixserve_patches.mlx.adapter.core import Sampler
from fixserve_patches.mlx_vlm.adapter.upstream import GROUPED, ONE_STAGE, PROMPTS, SERVER, STAGED

_OWNER = Namespace(f"{SERVER}.generation:ResponseGenerator", STAGED)
_ARGUMENTS = Namespace(f"{SERVER}.request_normalization", STAGED)
_GENERATION = Namespace(f"{SERVER}.generation", STAGED)
_PACKAGE = Namespace(SERVER, STAGED)

# Each step may give another body for the server to read. Unlike a hook, it sees every dialect.
handing_over: Stage[Callable[[Request], Body | None]] = Stage()
listing_models: Stage[ReadEdit] = Stage()
# The coordinator of a cluster hands each request to all of its ranks here.
relaying = Namespace(f"{SERVER}.distributed:Coordinator", STAGED, if_module_exists=True).stage(
    "relay", "path body"
)

# The values of `model_kind` with which a route asks for the model that generates text.
TEXT_MODEL_KINDS = ("auto", "text_generation")
# Every route gets its model here, and loads it if need be.
getting_model = WrapStage(
    Namespace(SERVER, ONE_STAGE).seam("get_cached_model", "model_path adapter_path"),
    Namespace(f"{SERVER}.app", STAGED).seam("get_cached_model", "model_path adapter_path"),
)
reading_settings = _ARGUMENTS.stage("_build_gen_args", "request")
rendering = PROMPTS.stage("apply_chat_template", "processor config prompt")
# The schema of a reply passes here on its way to llguidance, on every route.
writing_schema = Namespace("mlx_vlm.structured", STAGED).stage("_serialize_schema", "schema")
choosing_tool_parser = _PACKAGE.stage("_infer_tool_parser_from_processor", "processor")
loading_tool_parser = _PACKAGE.stage("load_tool_module", "tool_parser_type")
# A route gives a prompt to the generation thread, and gets an iterator over the reply.
submitting = _OWNER.stage("generate", "prompt * args")
making_budget = _OWNER.stage("_make_thinking_budget_criteria", "args input_ids")
checking_size = _GENERATION.stage("_check_configured_context_budget", "prompt_tokens max_tokens")

# These run in the generation thread.
generation_loop = _OWNER.stage("_run")
loading = _OWNER.stage("_initialize_model")
# Each round of the loop takes the requests that have arrived, and learns whether it should stop.
receiving = _OWNER.stage("_collect_pending_requests", "active")
cancelling = _OWNER.stage("_drain_cancellations")
embedding = _OWNER.stage("_gpu_embed", "raw_inputs images")
choosing_batch = _OWNER.on(GROUPED).stage("_batch_key", "request")
making_sampler = _OWNER.stage("_make_sampler", "args")
making_processors = _OWNER.stage("_make_logits_processors", "args")

# A fix that uses any of these names lists them among its seams.
QUEUED_REQUEST = (_GENERATION / "QueuedGenerationRequest").seams(
    "raw_inputs args images audio videos apc_semantic_hash"
)
LOADED = _OWNER.seams("model_path adapter_path apc_manager requests")
CACHE_MODE = _OWNER.seam("apc_mode")
EMPTY_REPLY = (_GENERATION / "GenerationContext").seams("uid prompt_tokens")
REQUESTS = _OWNER.seam("requests")
sampler_maker: Attribute[Callable[..., Sampler | None]] = _OWNER.attribute("_make_sampler")


class ReplyItems(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """The server's iterator over a reply, whose items come from `advance`. Any thread may read."""

    def __init__(self, items: object, advance: Callable[[], object]) -> None:
        super().__init__(items)
        self._self_advance = advance

    def __iter__(self) -> "ReplyItems":
        return self

    def __next__(self) -> object:
        return self._self_advance()


def empty_reply() -> tuple[object, Iterator[object]]:
    """Return a result of `submitting` for a request that gets no token."""
    context = import_module(_GENERATION.path).GenerationContext(uid=-1, prompt_tokens=0)
    nothing: tuple[object, ...] = ()
    return context, (item for item in nothing)  # the server closes it


def has_a_token(item: object) -> bool:
    """Return False for an item of a reply that tells of progress, or has only the last text."""
    return getattr(item, "token_count", 1) > 0


@contextmanager
def noting_errors(exchange: Exchange | None) -> Iterator[None]:
    """Note an `ApiError` in the exchange, since the server turns every exception into a 500."""
    try:
        yield
    except ApiError as error:
        if exchange is not None:
            exchange.error = error
        raise
