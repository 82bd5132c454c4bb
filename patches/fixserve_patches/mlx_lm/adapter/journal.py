"""Tells the journal how a request fares in mlx-lm's server."""

import time
from collections.abc import Callable, Iterator

from fixserve import Proceed
from fixserve.journal.reporting import report, working_on
from fixserve.records import count_prompt_tokens
from fixserve_patches.mlx_lm.adapter import server, store, types
from fixserve_patches.shared.recent_prompts import tell_prompt


def watched(
    proceed: Proceed[types.Submitted], progress_callback: Callable[..., object] | None
) -> types.Submitted:
    """In the handler's thread, which gets the prefill's progress and then the tokens."""

    def on_progress(done: int, total: int) -> None:
        if context is not None and total <= len(context.prompt):
            report(read=len(context.prompt) - total + done)
        if progress_callback:
            progress_callback(done, total)

    def counted(responses: Iterator[types.Response]) -> Iterator[types.Response]:
        count = 0
        try:
            for count, response in enumerate(responses, 1):
                if count == 1:
                    report(first_token=time.time())
                yield response
        finally:
            report(number, generated=count)

    context, number = None, working_on.get()
    context, responses = proceed(progress_callback=on_progress)
    return context, counted(responses)


def _take_up(job: server.Job) -> None:
    working_on.put(job.submission.number if job.submission else None)


def _put_down() -> None:
    """What follows is the work of a whole batch."""
    working_on.put(None)


def _count(entry: store.Entry) -> None:
    count_prompt_tokens(reused=entry.held, computed=(computed := len(entry.tokens) - entry.held))
    tell_prompt(entry.tokens)
    report(began=time.time(), read=entry.held, computed=computed)


WRAPS = (server.taken_up(_take_up), server.receiving(_put_down), store.found(_count))
