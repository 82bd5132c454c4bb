"""Counts what llama-server computes, from the timings of all that the gateway has it do."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from fixserve import Chunk
from fixserve.gateway.child_process import QUESTION
from fixserve.gateway.request import GatewayRequest
from fixserve.journal.entries import JOURNAL
from fixserve.journal.facts import Loss, prints_date
from fixserve.journal.reporting import report, working_on
from fixserve.protocol import sse
from fixserve.protocol.paths import Body
from fixserve.records import count_prompt_tokens
from fixserve_patches.llama_server.adapter import ram_cache
from fixserve_patches.llama_server.adapter.dialects import is_progress
from fixserve_patches.llama_server.adapter.instance import Instance, slots_of


@dataclass
class _Attempt:
    """The times of a request's latest attempt, and the tokens that were computed ahead of it."""

    sent_at: float = 0
    first_token_at: float | None = None
    computed_in_parts: int = 0


def note_part(answer: Body, request: GatewayRequest | None = None) -> None:
    """Count a `/completion` of the gateway's own, which may have read a part of `request`."""
    timings = answer.get("timings")
    if not timings:
        return
    computed = timings["prompt_n"]
    count_prompt_tokens(reused=0, computed=computed)
    if request is not None:
        request.state.of_steps.get(_Attempt).computed_in_parts += computed
    if any(entry.number == working_on.get() for entry in JOURNAL.running()):
        began = time.time() - timings["prompt_ms"] / 1000
        report(began=began, computed=computed, read=timings["cache_n"] + computed)


def note_sent(request: GatewayRequest) -> None:
    """Note that an attempt goes to the server. With a free slot, it begins at once."""
    attempt = request.state.of_steps.get(_Attempt)
    attempt.sent_at = time.time()
    attempt.first_token_at = None
    model = request.state.model
    if model and len(model.process.working_on) < slots_of(model.process):
        report(request.state.number, has_begun=True)
    if isinstance(model, Instance) and not model.has_no_model:
        name = model.name or model.setup.alias
        report(request.state.number, model=name, prints_date=prints_date(model.setup.chat_template))


def known_loss(model: Instance, others_came: bool) -> Loss | None:
    """Return why the server has lost a prompt, if that follows from its flags. It never tells."""
    if model.flags.forbids_prompt_cache():
        return "disabled"
    has_only_one_slot = model.setup.slots == 1 and model.flags.number(ram_cache.FLAG, -1) == 0
    return "evicted" if has_only_one_slot and others_came else None


def note_first_event(request: GatewayRequest, event: Chunk) -> bool:
    """Return whether an event has a token. Before that come only pings and progress."""
    if not sse.has_data(event) or is_progress(event):
        return False
    now = time.time()
    report(request.state.number, first_token=now)
    request.state.of_steps.get(_Attempt).first_token_at = now
    return True


def note_reply(request: GatewayRequest, chunks: Sequence[Chunk]) -> tuple[int, int] | None:
    """Count a reply, and return the size of its prompt and how much of that was cached."""
    number = request.state.number
    attempt = request.state.of_steps.get(_Attempt)
    given = (chunk.usage for chunk in chunks if not is_progress(chunk))
    usages = [usage for usage in given if usage]
    prompt_counts = None
    for usage in usages:
        if usage.prompt and usage.cached is not None:
            prompt_counts = (usage.prompt, usage.cached)
            break
    if prompt_counts:
        prompt, cached = prompt_counts
        computed = max(prompt - cached, 0)
        reused = 0 if number == QUESTION else max(cached - attempt.computed_in_parts, 0)
        count_prompt_tokens(reused=reused, computed=computed)
        attempt.computed_in_parts = 0
        report(number, prompt=prompt, computed=computed)
    if generated := [usage.generated for usage in usages if usage.generated is not None]:
        report(number, generated=generated[-1])
    began = attempt.sent_at
    timed = [chunk for chunk in chunks if not chunk.is_large and chunk.mentions(b'"timings"')]
    timings = timed[-1].json.get("timings") if timed else None
    if timings and "prompt_ms" in timings:
        first = attempt.first_token_at or time.time() - (timings.get("predicted_ms") or 0) / 1000
        began = max(began, first - (timings["prompt_ms"] or 0) / 1000)
        report(number, first_token=first)
    report(number, began=began)
    return prompt_counts
