"""The same fixes before mlx-vlm 0.5, on the tiny Gemma 4, since only vision models load there."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fixserve.protocol.paths import at
from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.agents.cases.silence import neither_stream_falls_silent
from fixserve_compat.agents.helper import CHAT, MESSAGES, RESPONSES, Asker
from fixserve_compat.mlx_vlm.serving import GREEDY_WORDS, serve, tiny_gemma
from fixserve_compat.workloads.requests import words

_SHORT = {"max_tokens": 3, **GREEDY_WORDS}
_CONTEXT = 300


@contextmanager
def _asking(lab: Lab, context: int = _CONTEXT, **options: Any) -> Iterator[Asker]:
    """Start the server on a copy of the tiny Gemma that has this context."""
    folder = lab.directory / "model"
    folder.mkdir()
    for file in Path(tiny_gemma(lab)).iterdir():
        (folder / file.name).symlink_to(file)
    path = folder / "config.json"
    config = json.loads(path.read_text())
    config["text_config"]["max_position_embeddings"] = context
    path.unlink()
    path.write_text(json.dumps(config))
    with serve(lab, model=str(folder), **options) as server:
        ask = Asker(server, str(folder))
        ask(CHAT, "Hi", **_SHORT)
        yield ask


def messages_on_gemma(lab: Lab) -> Evidence:
    """A message and its count must agree with the same chat completion."""
    with _asking(lab, gateway=True) as ask:
        chat = ask(CHAT, "Hi", **_SHORT)
        for stream in (False, True):
            said = ask(MESSAGES, "Hi", stream=stream, **_SHORT)
            yield Check.equal(f"stream={stream}", (said.reply.status, said.text), (200, chat.text))
        count = ask(f"{MESSAGES}/count_tokens", "Hi").last.get("input_tokens")
        yield Check.equal("the count", count, said.usage.prompt)


def responses_on_gemma(lab: Lab) -> Evidence:
    """A response must agree with the same chat completion, and the next turn must have it."""
    short = {"max_output_tokens": 3, **GREEDY_WORDS}
    with _asking(lab, gateway=True) as ask:
        chat = ask(CHAT, "Hi", **_SHORT)
        first = ask(RESPONSES, "Hi", **short)
        second = ask(RESPONSES, "Hi", previous_response_id=first.last.get("id"), **short)
    yield Check.equal("the text", (first.reply.status, first.text), (200, chat.text))
    has_history = (second.usage.prompt or 0) > (first.usage.prompt or 0)
    yield Check("the next turn has the last", has_history, str(second))


def billing_lines_on_gemma(lab: Lab) -> Evidence:
    """Two conversations have billing lines of different lengths."""
    line = "x-anthropic-billing-header: cc_version=2.1.358.{};"
    with _asking(lab, gateway=True) as ask:
        sizes = {
            ask(MESSAGES, "Hi", system=line.format(n), **_SHORT).usage.prompt for n in (1, 999)
        }
    yield Check("both prompts are the same", len(sizes) == 1 and None not in sizes, str(sizes))


def full_context_on_gemma(lab: Lab) -> Evidence:
    """A prompt is longer than the context."""
    with _asking(lab) as ask:
        for stream in (False, True):
            reply = ask(CHAT, words(_CONTEXT), stream=stream, **_SHORT).reply
            seen = (reply.status, at(reply.error, ("code",)))
            yield Check.equal(f"stream={stream}", seen, (400, "context_length_exceeded"))


def role_on_gemma(lab: Lab) -> Evidence:
    """SDKs join every string of a stream."""
    with _asking(lab) as ask:
        choices = ask(CHAT, "Hi", stream=True, **_SHORT).reply.choices
    roles = "".join(at(choice, ("delta", "role")) or "" for choice in choices)
    yield Check.equal("the role", roles, "assistant")


def default_model_on_gemma(lab: Lab) -> Evidence:
    """A request names `default_model`, as it may on mlx-lm."""
    with _asking(lab) as ask:
        said = ask(CHAT, "Hi", model="default_model", **_SHORT)
    yield Check("it is the loaded model", said.reply.ok, str(said))


def list_on_gemma(lab: Lab) -> Evidence:
    """The model is a local one."""
    with _asking(lab) as ask:
        entry = at(ask.server.get("/v1/models").events, (0, "data", 0)) or {}
    yield Check.equal(
        "its entry", [entry.get("id"), entry.get("context_length")], [ask.model, _CONTEXT]
    )


def waiting_stream_on_gemma(lab: Lab) -> Evidence:
    """A stream waits behind one with no end."""
    with _asking(lab, context=32768, gateway=True) as ask:
        yield neither_stream_falls_silent(ask, CHAT, **GREEDY_WORDS)


def plain_turns_on_gemma(lab: Lab) -> Evidence:
    """The fix has nothing to work with here, so this only shows that the server still answers."""
    with _asking(lab) as ask:
        chat = ask(CHAT, "Hi", **_SHORT)
        response = ask(RESPONSES, "Hi", max_output_tokens=3)
    yield Check("both routes answer", chat.reply.ok and response.reply.status == 200, str(response))


_BY_FIX = {
    "messages-api": messages_on_gemma,
    "billing-line": billing_lines_on_gemma,
    "context-limit": full_context_on_gemma,
    "joinable-streams": role_on_gemma,
    "model-names": default_model_on_gemma,
    "model-list": list_on_gemma,
    "keep-alive": waiting_stream_on_gemma,
    "chat-history": plain_turns_on_gemma,
    "responses-api": responses_on_gemma,
    "prefix-cache": plain_turns_on_gemma,
    "tool-calls": plain_turns_on_gemma,
    "constraints": plain_turns_on_gemma,
    "schema-check": plain_turns_on_gemma,
    "disk-cache": plain_turns_on_gemma,
    "memory-budget": plain_turns_on_gemma,
    "abandoned-requests": plain_turns_on_gemma,
    "private-requests": plain_turns_on_gemma,
    "media-cache": plain_turns_on_gemma,
    "thinking-controls": plain_turns_on_gemma,
    "loop-guard": plain_turns_on_gemma,
    "sampling-defaults": plain_turns_on_gemma,
    "control-tokens": plain_turns_on_gemma,
    "request-fields": plain_turns_on_gemma,
    "reply-shape": plain_turns_on_gemma,
}
CASES = [Case(f"mlx-vlm.{name}", run, versions="<0.5") for name, run in _BY_FIX.items()]
