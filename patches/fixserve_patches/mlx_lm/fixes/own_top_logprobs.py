"""With top_logprobs, an entry names another token than the one written, and its list is unsorted.

Names the written token, and lists the likeliest first. Before 0.31.2 it also gives each request in
a batch its own number of them, in place of that of the request that came last.
"""

from collections.abc import Iterator
from typing import Any, Protocol, cast

from fixserve import Changes, ModuleFix, Proceed
from fixserve_patches.mlx.adapter.core import Array, Generated, Sampler
from fixserve_patches.mlx_lm.adapter import generation, server, types, upstream
from fixserve_patches.mlx_lm.adapter.state import PROCESS

FIX = ModuleFix(__name__)

# These are places in the tuple of a prompt that waits for a one-stage batch.
_UID = 0
_SAMPLER = 4


class _RequestSampler(Protocol):
    """The sampler that the server makes for a request. It stays with that request's row."""

    top_logprobs: int


class _Likeliest(list[dict[str, Any]]):
    """The likeliest tokens at one place of a reply, in order, and the token that was written there.

    The handler passes this list on as it is, while it drops or trims what else it knows of a token.
    """

    def __init__(self, response: types.Response, tokenizer: Any) -> None:
        # Of equally likely tokens, greedy decoding takes the lowest id.
        super().__init__(sorted(response.top_tokens, key=lambda top: (-top["logprob"], top["id"])))
        self.written = {
            "id": response.token,
            "token": tokenizer.convert_ids_to_tokens([response.token])[0],
            "logprob": response.logprob,
        }


@FIX.after(server.submitting)
def _sort_top_tokens(
    result: types.Submitted,
    owner: types.ResponseGenerator,
    /,
    generation_args: types.GenerationArguments,
) -> types.Submitted | None:
    if generation_args.top_logprobs <= 0:
        return None
    context, responses = result
    tokenizer = owner.model_provider.tokenizer

    def in_order() -> Iterator[types.Response]:
        for response in responses:
            response.top_tokens = _Likeliest(response, tokenizer)
            yield response

    return context, in_order()


@FIX.after(server.wording)
def _name_written_tokens(result: dict[str, Any], /) -> None:
    logprobs = result["choices"][0].get("logprobs") or {}
    for entry in logprobs.get("content", ()):
        if isinstance(likeliest := entry.get("top_logprobs"), _Likeliest):
            entry.update(likeliest.written)


@FIX.after(server.making_sampler, versions=upstream.ONE_STAGE)
def _note_count_on_sampler(result: Sampler, /, args: types.GenerationArguments) -> None:
    cast(_RequestSampler, result).top_logprobs = args.top_logprobs


@FIX.around(generation.advancing, versions=upstream.ONE_STAGE)
def _note_counts_of_step(
    proceed: Proceed[list[Generated]], generator: types.BatchGenerator, /
) -> list[Generated]:
    """Note how many of the likeliest tokens each row of this step is to list."""
    samplers = {waiting[_UID]: waiting[_SAMPLER] for waiting in generator.unprocessed_prompts}
    batch = generator.active_batch
    if batch is not None:
        samplers.update(zip(batch.uids, batch.samplers, strict=True))
    responses = proceed()
    wanted = {}
    for response in responses:
        count = getattr(samplers.get(response.uid), "top_logprobs", None)
        if count is not None:
            # Holding the array keeps its id from going to another.
            wanted[id(response.logprobs)] = (response.logprobs, count)
    if wanted:
        PROCESS.wanted_top_logprobs = wanted
    return responses


@FIX.before(server.listing_top_logprobs, versions=upstream.ONE_STAGE)
def _use_own_count(logprobs: Array) -> Changes:
    wanted = PROCESS.wanted_top_logprobs.get(id(logprobs))
    if wanted is None:
        return None
    _, count = wanted
    return {"top_logprobs": count}
