"""A request's effort and budget for thinking are ignored, and only one switch turns it off.

Sets the variables that the template has for them, and closes a thought at its budget. Counts the
tokens of the reasoning.
"""

from collections.abc import Iterator

from fixserve import ModuleFix, current_exchange
from fixserve_patches.mlx.adapter.core import Processor, Processors
from fixserve_patches.mlx.thinking import closer_for, closing_thoughts, controls_of
from fixserve_patches.mlx_lm.adapter import server, types
from fixserve_patches.mlx_lm.adapter.marks import Marks, reply_parts
from fixserve_patches.mlx_lm.adapter.state import submission_of
from fixserve_patches.shared.thinking.counting import reasoning_counter, report_reasoning_tokens
from fixserve_patches.shared.thinking.options import thinking_options_of
from fixserve_patches.shared.tool_calls.options import tool_options_of

FIX = ModuleFix(__name__, reply_hooks=(report_reasoning_tokens,))


@FIX.before(server.submitting)
def _note_options(generation_args: types.GenerationArguments) -> None:
    """Put a chat's options with its arguments, so that they reach the other ranks too."""
    exchange = current_exchange()
    if exchange and exchange.request.is_chat:
        submission = submission_of(generation_args)
        submission.thinking = thinking_options_of(exchange.request.body)
        submission.tool_options = tool_options_of(exchange.request.body)


@FIX.at(server.taken_up)
def _set_variables(job: server.Job) -> None:
    if options := job.submission.thinking:
        controls = controls_of(job.tokenizer, flags=job.provider.cli_args.chat_template_args)
        thinking = controls.apply(options, job.arguments.chat_template_kwargs or {})
        job.arguments.chat_template_kwargs = dict(thinking.variables)
        job.thinking_budget = thinking.budget


@FIX.after(server.making_processors)
def _add_closer(result: list[Processor], /) -> Processors:
    job = server.current_job()
    if job is None or job.submission.thinking is None:
        return None
    parts = reply_parts(FIX.id, job.tokenizer, job.prompt, job.submission.tool_options)
    closer = closer_for(job.tokenizer, parts, job.thinking_budget, job.submission.loop_fix)
    return [*result, closing_thoughts(closer)] if closer else None


@FIX.after(server.submitting)
def _count_reasoning(
    result: types.Submitted,
    owner: types.ResponseGenerator,
    /,
    generation_args: types.GenerationArguments,
) -> types.Submitted | None:
    exchange = current_exchange()
    if exchange is None or not exchange.request.is_chat:
        return None
    context, responses = result
    tokenizer = owner.model_provider.tokenizer
    counter = reasoning_counter(exchange)
    tool_options = submission_of(generation_args).tool_options
    parts = reply_parts(FIX.id, tokenizer, context.prompt, tool_options)
    counter.begin(parts)
    marks = Marks(tokenizer, is_reasoning=parts.starts_in_a_thought)

    def counted() -> Iterator[types.Response]:
        for response in responses:
            if counter.is_counting:
                counter.add(marks.text_of(response))
            yield response

    return (context, counted()) if counter.is_counting else None
