"""A model that repeats itself goes on until its limit, or the end of the context.

Closes a thought that loops, so that the model answers, and cuts an answer that does so for long.
"""

from collections.abc import Iterator
from copy import copy
from functools import partial

from fixserve import ModuleFix, Proceed, current_exchange
from fixserve_patches.mlx_lm.adapter import server, types
from fixserve_patches.mlx_lm.adapter.marks import reply_parts
from fixserve_patches.mlx_lm.adapter.state import submission_of
from fixserve_patches.shared.loops.watch import LoopWatch, is_guarded

FIX = ModuleFix(__name__, requires=("mlx-lm.thinking-controls",))


@FIX.around(server.submitting)
def _watch(
    proceed: Proceed[types.Submitted],
    owner: types.ResponseGenerator,
    /,
    generation_args: types.GenerationArguments,
) -> types.Submitted:
    exchange = current_exchange()
    if exchange is None or not is_guarded(exchange.request.body):
        return proceed()
    submission = submission_of(generation_args)
    submission.loop_fix = FIX.id
    context, responses = proceed()
    tokenizer = owner.model_provider.tokenizer
    parts = partial(reply_parts, FIX.id, tokenizer, context.prompt, submission.tool_options)
    return context, _until_a_loop(context, responses, LoopWatch(FIX.id, tokenizer.decode, parts))


def _until_a_loop(
    context: types.GenerationContext, responses: Iterator[types.Response], watch: LoopWatch
) -> Iterator[types.Response]:
    for response in responses:
        if not response.finish_reason and watch.ends_with(response.token):
            last = copy(response)
            last.finish_reason = "length"
            yield last
            context.stop()
            return
        yield response
