"""With top_logprobs, an entry names another token than the one written, and its list is unsorted.

Names the written token, and lists the likeliest first. Before 0.31.2 it also gives each request in
a batch its own number of them, in place of that of the request that came last.
"""

from collections.abc import Iterator
from typing import Any

from fixserve import Changes, ModuleFix, Proceed
from fixserve_patches.mlx.adapter.core import Array, Generated, Sampler
from fixserve_patches.mlx_lm.adapter import generation, server, types, upstream

FIX = ModuleFix(__name__)

# For the rows of the server's latest step, by the id of their log-probabilities.
_wanted: dict[int, tuple[Array, int]] = {}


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
def _submit(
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
def _make_sampler(result: Sampler, /, args: types.GenerationArguments) -> None:
    # Each request gets a sampler of its own, which stays with its row.
    vars(result)["top_logprobs"] = args.top_logprobs


@FIX.around(generation.advancing, versions=upstream.ONE_STAGE)
def _next(proceed: Proceed[list[Generated]], generator: types.BatchGenerator, /) -> list[Generated]:
    samplers = {waiting[0]: waiting[4] for waiting in generator.unprocessed_prompts}
    if (batch := generator.active_batch) is not None:
        samplers.update(zip(batch.uids, batch.samplers, strict=True))
    responses = proceed()
    if own := [row for row in responses if hasattr(samplers.get(row.uid), "top_logprobs")]:
        _wanted.clear()
        _wanted.update({id(r.logprobs): (r.logprobs, samplers[r.uid].top_logprobs) for r in own})
    return responses


@FIX.before(server.listing_top_logprobs, versions=upstream.ONE_STAGE)
def _format(logprobs: Array, top_logprobs: int) -> Changes:
    return {"top_logprobs": _wanted.get(id(logprobs), (None, top_logprobs))[1]}
