"""Each request in a batch gets the number of top log-probabilities that it asked for."""

import threading
from typing import Any

from fixserve import Fix, Wrap
from fixserve_patches.mlx_lm.upstream import GENERATE, ONE_STAGE, SERVER, Wrapped

ID = "mlx-lm.own-top-logprobs"


class _Wishes(threading.local):
    def __init__(self) -> None:
        self.of_row: dict[int, tuple[Any, int]] = {}


_wishes = _Wishes()


def _make_sampler(wrapped: Wrapped, _: None, /, args: Any, tokenizer: Any) -> Any:
    # Each request gets a sampler of its own, which stays with its row.
    sampler = wrapped(args, tokenizer)
    sampler.top_logprobs = args.top_logprobs
    return sampler


def _next(wrapped: Wrapped, generator: Any, /) -> Any:
    samplers = {waiting[0]: waiting[4] for waiting in generator.unprocessed_prompts}
    if (batch := generator.active_batch) is not None:
        samplers.update(zip(batch.uids, batch.samplers, strict=True))
    responses = wrapped()
    _wishes.of_row = {
        id(response.logprobs): (response.logprobs, samplers[response.uid].top_logprobs)
        for response in responses
        if hasattr(samplers.get(response.uid), "top_logprobs")
    }
    return responses


def _format(wrapped: Wrapped, _: None, /, logprobs: Any, top_logprobs: int, tokenizer: Any) -> Any:
    _, own = _wishes.of_row.get(id(logprobs), (None, top_logprobs))
    return wrapped(logprobs, own, tokenizer)


FIX = Fix(
    id=ID,
    symptom="Every request in a batch gets the top_logprobs of the one that came last.",
    remedy="Keeps the number with each row.",
    affects=ONE_STAGE,
    wraps=(
        Wrap(f"{SERVER}:_make_sampler", _make_sampler, parameters=("args", "tokenizer")),
        Wrap(f"{GENERATE}:BatchGenerator.next", _next),
        Wrap(f"{SERVER}:_format_top_logprobs", _format, parameters=("logprobs", "top_logprobs")),
    ),
)
