"""Sends one streamed request, and finds its times and its counts of tokens."""

import re
import time
from typing import Any, NamedTuple

from fixserve_compat.architectures.scenes import ROUTE
from fixserve_compat.architectures.session.results import Turn
from fixserve_compat.harness.live import LiveServer, Reply
from fixserve_compat.llama_server.serving import computed_so_far
from fixserve_compat.workloads.chats import Messages, computed_tokens

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")


class _Counts(NamedTuple):
    prompt: int | None
    computed: int | None
    generated: int | None


class Timer:
    """Asks one running server. `kind` is its name, such as mlx-lm."""

    def __init__(self, kind: str, server: LiveServer, model_path: str) -> None:
        self._kind = kind
        self._server = server
        self._settings: dict[str, Any] = {
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if kind == "mlx-vlm":
            self._settings["model"] = model_path

    def ask(self, name: str, messages: Messages, max_tokens: int) -> tuple[Turn, str]:
        """Return the turn and the reply's text. Raise if the server hangs or has ended."""
        assert self._server.process is not None
        logged = len(self._server.process.log())
        read_before = computed_so_far(self._server) if self._kind == "llama-server" else None
        body = {"messages": messages, "max_tokens": max_tokens, **self._settings}
        arrivals: list[float] = []
        began = time.perf_counter()
        reply = self._server.post(ROUTE, body, lambda: arrivals.append(time.perf_counter()))
        if (reply.broken or "").startswith(("TimeoutError", "hangs", "the server's process")):
            raise RuntimeError(f"{name}: {reply}")
        if not reply.ok:
            return Turn(name, error=str(reply)), ""
        counts = _from_usage(reply)
        if read_before is not None:  # this takes in what the gateway has it read beforehand
            counts = counts._replace(computed=computed_so_far(self._server) - read_before)
        elif self._kind == "llama-cpp" and not reply.usage:
            counts = _from_log(self._server.process.log()[logged:])
        times = [at for at, event in zip(arrivals, reply.events, strict=True) if _has_token(event)]
        reused = None
        if counts.prompt is not None and counts.computed is not None:
            reused = max(counts.prompt - counts.computed, 0)
        turn = Turn(
            name,
            prompt_tokens=counts.prompt,
            computed_tokens=counts.computed,
            reused_tokens=reused,
            generated_tokens=counts.generated,
            first_token_seconds=times[0] - began,
            generating_seconds=times[-1] - times[0],
        )
        return turn, "".join((c.get("delta") or {}).get("content") or "" for c in reply.choices)


def _has_token(event: Any) -> bool:
    """Return whether an event brings text or ends the reply, and does not only name the role."""
    choices = event.get("choices", ()) if isinstance(event, dict) else ()
    return any(
        choice.get("finish_reason") or any(map((choice.get("delta") or {}).get, _TEXT_FIELDS))
        for choice in choices
    )


def _from_usage(reply: Reply) -> _Counts:
    """Read the last usage, since some servers send the usage so far with each token."""
    last = Reply(events=reply.events[::-1])
    computed = None if last.cached_tokens is None else computed_tokens(last)
    return _Counts(last.usage.get("prompt_tokens"), computed, last.usage.get("completion_tokens"))


def _from_log(log: str) -> _Counts:
    """Read what bare llama-cpp-python logs as reused and computed. Its streams have no usage."""
    read = re.search(r"prompt eval time =.*?/ *(\d+) tokens", log)
    steps = re.search(r" eval time =.*?/ *(\d+) runs", log)
    if not (read and steps):
        return _Counts(None, None, None)
    hit = re.search(r"(\d+) prefix-match hit", log)
    reused = int(hit[1]) if hit else 0
    return _Counts(reused + int(read[1]), int(read[1]), int(steps[1]) + 1)
