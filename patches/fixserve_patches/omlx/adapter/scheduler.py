"""The stages of oMLX's scheduler, which reads prompts itself and decodes with mlx-lm."""

from collections import deque
from typing import Any, Protocol

from fixserve import Namespace
from fixserve.upstream import LazyModule
from fixserve_patches.mlx.prefill import cut_embeddings

MODULE = Namespace("omlx.scheduler")
_module: Any = LazyModule(MODULE.path)


class Request(Protocol):
    prompt_token_ids: list[int]


class Scheduler(Protocol):
    model: object
    waiting: deque[Request]


# Once for each request, however its prompt is read. It returns a sampler and the processors.
preparing_to_sample = (MODULE / "Scheduler").stage(
    "_build_sampler_and_processors", "sampling_params request"
)
making_penalties = MODULE.stage("make_logits_processors")
REQUEST = Namespace("omlx.request:Request").seams_of(Request)
prefilling = (MODULE / "Scheduler").stage("_do_external_prefill", "request")
PREFILLS = (
    *(MODULE / "Scheduler").seams_of(Scheduler),
    *MODULE.seams("_advance_vlm_extra _slice_vlm_extra"),
)


def cut_inputs(options: dict[str, Any], start: int, end: int) -> dict[str, Any]:
    """Return the arguments of a model's call for a part of its tokens, as the app cuts them."""
    cut = cut_embeddings(options, start, end)
    if extra := options.get("vlm_extra_kwargs"):
        rest = _module._advance_vlm_extra(extra, start)
        cut["vlm_extra_kwargs"] = _module._slice_vlm_extra(rest, end - start)
    return cut
