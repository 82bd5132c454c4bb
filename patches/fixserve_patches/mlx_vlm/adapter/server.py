"""The stages of a request in mlx-vlm's server, from its route to its generation thread."""

from collections.abc import Iterator
from contextlib import contextmanager

from fixserve import ApiError, Exchange
from fixserve.seam import WrapStage
from fixserve_patches.features.mlx.adapter.core import Sampler
from fixserve_patches.features.upstream import Namespace
from fixserve_patches.mlx_vlm.adapter.types import GenerationArguments, ResponseGenerator
from fixserve_patches.mlx_vlm.adapter.upstream import GROUPED, ONE_STAGE, SERVER, STAGED

_OWNER = Namespace(f"{SERVER}.generation:ResponseGenerator", STAGED)
_ARGUMENTS = Namespace(f"{SERVER}.request_normalization", STAGED)

# Every route gets its model here, and loads it if need be.
getting_model = WrapStage(
    Namespace(SERVER, ONE_STAGE).seam("get_cached_model", "model_path adapter_path"),
    Namespace(f"{SERVER}.app", STAGED).seam("get_cached_model", "model_path adapter_path"),
    order="default-adapter model-swap untrusted-code",
)
reading_settings = WrapStage(_ARGUMENTS.seam("_build_gen_args", "request"))
submitting = WrapStage(_OWNER.seam("generate", "args"), order="stop-strings request-checks")
generation_loop = WrapStage(_OWNER.seam("_run"))
receiving = WrapStage(_OWNER.seam("_collect_pending_requests", "active"))
cancelling = WrapStage(_OWNER.seam("_drain_cancellations"))
choosing_batch = WrapStage(_OWNER.on(GROUPED).seam("_batch_key", "request"))
SAMPLERS = _OWNER.seam("_make_sampler", "args")
making_sampler = WrapStage(SAMPLERS)
making_processors = WrapStage(
    _OWNER.seam("_make_logits_processors", "args"), order="graceful-decode shared-batch"
)


def make_sampler(server: ResponseGenerator, arguments: GenerationArguments) -> Sampler | None:
    return server._make_sampler(arguments)


@contextmanager
def noting_errors(exchange: Exchange | None) -> Iterator[None]:
    """The server turns every exception into a 500 of its own."""
    try:
        yield
    except ApiError as error:
        if exchange is not None:
            exchange.error = error
        raise
