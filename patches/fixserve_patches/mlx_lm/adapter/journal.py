"""Reports to the journal how a request fares in mlx-lm's server."""

import time
from collections.abc import Callable, Iterator

from fixserve import Proceed
from fixserve.journal.facts import SLACK_TOKENS, prints_date
from fixserve.journal.reporting import report, working_on
from fixserve.records import Model, count_prompt_tokens, show_model
from fixserve_patches.mlx_lm.adapter import server, store, types
from fixserve_patches.mlx_lm.adapter.listing import as_listed, context_of_loaded
from fixserve_patches.mlx_lm.adapter.state import store_state
from fixserve_patches.shared.checkpoints.tokens import pack
from fixserve_patches.shared.recent_prompts import loss_among, report_prompt


def watched(
    proceed: Proceed[types.Submitted], progress_callback: Callable[..., object] | None
) -> types.Submitted:
    """Submit a request, and report its prefill and its tokens as they reach the handler."""
    journal_number = working_on.get()
    context: types.GenerationContext | None = None

    def on_progress(done: int, total: int) -> None:
        if context is not None and total <= len(context.prompt):
            cached = len(context.prompt) - total
            report(read=cached + done)
        if progress_callback:
            progress_callback(done, total)

    context, responses = proceed(progress_callback=on_progress)
    return context, _counted(responses, journal_number)


def _counted(
    responses: Iterator[types.Response], journal_number: int | None
) -> Iterator[types.Response]:
    count = 0
    try:
        for count, response in enumerate(responses, 1):
            if count == 1:
                report(first_token=time.time())
            yield response
    finally:
        report(journal_number, generated=count)


def _start_reporting(job: server.Job) -> None:
    working_on.put(job.submission.journal_number)
    name, adapter, _ = server.names_in(job.provider)
    name = as_listed(name or "")
    report(
        starts_over=True,
        model=f"{name} with {adapter}" if adapter else name,
        prints_date=prints_date(getattr(job.tokenizer, "chat_template", "")),
    )


def _stop_reporting() -> None:
    """Report nothing more for the latest job, since what follows is the work of a whole batch."""
    working_on.put(None)


def _count_prompt(entry: store.Entry) -> None:
    if entry.job and entry.job.submission.reads_ahead:  # it may stop early, and counts for itself
        return
    computed = len(entry.tokens) - entry.held
    count_prompt_tokens(reused=entry.held, computed=computed)
    prompt = pack(entry.tokens)
    shared = report_prompt(prompt)
    report(began=time.time(), read=entry.held, cached=entry.held)
    if entry.job and entry.held < shared - SLACK_TOKENS:
        is_off = entry.job.cold or not entry.job.server.prompt_cache.max_size
        report(loss="disabled" if is_off else loss_among(_held_by(entry.job), prompt, shared))


def _held_by(job: server.Job) -> Iterator[bytes]:
    """Yield the tokens of each cache that the server has in memory."""
    prompt_cache = job.server.prompt_cache
    for _, tokens in store.keys_in(prompt_cache):
        yield pack(tokens)
    if checkpoints := store_state(prompt_cache).checkpoints:
        yield from checkpoints.tokens


def _show_model(result: object, provider: types.ModelProvider, /) -> None:
    name = as_listed(server.name_in(provider))
    model = Model(name, context_of_loaded(provider))
    show_model(lambda: model if provider.model is not None else None)


WRAPS = (
    server.taken_up(_start_reporting),
    server.receiving(_stop_reporting),
    store.found(_count_prompt),
    server.loading(_show_model),
)
