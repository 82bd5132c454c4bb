"""Counts what llama-server computes, from the timings of all that the gateway has it do."""

import time
from collections.abc import Sequence

from fixserve import Chunk
from fixserve.gateway.backend import Call
from fixserve.journal.entries import JOURNAL
from fixserve.journal.reporting import report, working_on
from fixserve.protocol import sse
from fixserve.protocol.paths import Body
from fixserve.records import count_prompt_tokens
from fixserve_patches.llama_server.adapter.instance import slots_of

_SENT = "sent at"
# Of the requests whose prompts are being read in parts: how many tokens that has computed.
_primed: dict[int, int] = {}


def note_part(answer: Body) -> None:
    """The answer to a `/completion` of the gateway's own."""
    if not (timings := answer.get("timings")):
        return
    count_prompt_tokens(reused=0, computed=(computed := timings["prompt_n"]))
    running = {entry.number for entry in JOURNAL.running()}
    for ended in _primed.keys() - running:
        del _primed[ended]
    if (number := working_on.get()) in running:
        _primed[number] = _primed.get(number, 0) + computed
        began = time.time() - timings["prompt_ms"] / 1000
        report(began=began, computed=computed, read=timings["cache_n"] + computed)


def note_sent(call: Call) -> None:
    call.state.notes[_SENT] = time.time()
    if (child := call.state.child) and len(child.working_on) < slots_of(child):
        report(call.state.number, has_begun=True)


def note_first_event(call: Call, event: Chunk) -> bool:
    """The server sends nothing before it has a token, but for pings and progress."""
    if is_token := sse.has_data(event) and event.find(b'"prompt_progress"') < 0:
        report(call.state.number, first_token=time.time())
        call.state.notes[_SENT] = call.state.notes[_SENT], time.time()
    return is_token


def note_reply(call: Call, chunks: Sequence[Chunk]) -> tuple[int, int] | None:
    """Returns the size of its prompt, and how much of that was cached."""
    usages = [usage for chunk in chunks if (usage := chunk.usage)]
    number, sent = call.state.number, call.state.notes[_SENT]
    counted = ((u.prompt, u.cached) for u in usages if u.prompt and u.cached is not None)
    if prompt_counts := next(counted, None):
        prompt, cached = prompt_counts
        computed = max(prompt - cached, 0)
        count_prompt_tokens(reused=max(cached - _primed.pop(number, 0), 0), computed=computed)
        report(number, prompt=prompt, computed=computed)
    if generated := [usage.generated for usage in usages if usage.generated is not None]:
        report(number, generated=generated[-1])
    sent, first = sent if isinstance(sent, tuple) else (sent, None)
    small = [c.json.get("timings") for c in chunks if not c.is_large and c.find(b'"timings"') > 0]
    if small and "prompt_ms" in (timings := small[-1] or {}):
        first = first or time.time() - (timings.get("predicted_ms") or 0) / 1000
        sent = max(sent, first - (timings["prompt_ms"] or 0) / 1000)
        report(number, first_token=first)
    report(number, began=sent)
    return prompt_counts
