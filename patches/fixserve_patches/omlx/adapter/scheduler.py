"""The stages of oMLX's scheduler, which reads prompts itself and decodes with mlx-lm."""

from typing import Protocol

from fixserve import Namespace

MODULE = Namespace("omlx.scheduler")


class Request(Protocol):
    prompt_token_ids: list[int]


# Once for each request, however its prompt is read. It returns a sampler and the processors.
preparing_to_sample = (MODULE / "Scheduler").stage(
    "_build_sampler_and_processors", "sampling_params request"
)
making_penalties = MODULE.stage("make_logits_processors")
REQUEST = Namespace("omlx.request:Request").seams_of(Request)
