"""Reports to the journal how a request fares in mlx-lm's server."""

import time
from collections.abc import Callable, Iterator

from fixserve import Proceed
from fixserve.journal.reporting import report, working_on
from fixserve.records import count_prompt_tokens
from fixserve_patches.mlx_lm.adapter import server, store, types
from fixserve_patches.shared.recent_prompts import report_prompt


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


def _stop_reporting() -> None:
    """Report nothing more for the latest job, since what follows is the work of a whole batch."""
    working_on.put(None)


def _count_prompt(entry: store.Entry) -> None:
    if entry.job and entry.job.submission.reads_ahead:  # it may stop early, and counts for itself
        return
    computed = len(entry.tokens) - entry.held
    count_prompt_tokens(reused=entry.held, computed=computed)
    report_prompt(entry.tokens)
    report(began=time.time(), read=entry.held, computed=computed)


WRAPS = (
    server.taken_up(_start_reporting),
    server.receiving(_stop_reporting),
    store.found(_count_prompt),
)
