"""Reads and corrects the token counts in a reply or an event, whatever its dialect."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from fixserve import events

LARGE_REPLY_BYTES = 2**18

_GENERATED = ("completion_tokens", "output_tokens", "tokens_predicted", "predicted_n")
_CACHED = ("cache_n", "cached_tokens", "cache_read_input_tokens")
_PROMPT = ("prompt_tokens", "input_tokens", "tokens_evaluated")
# No other object is looked into, since a tool's input may have keys of the same names.
_HOLD_COUNTS = (
    *("message", "response", "usage", "timings"),
    *("prompt_tokens_details", "input_tokens_details"),
)


def _holders(node: Any) -> Iterator[dict[str, Any]]:
    for holder in node if isinstance(node, list) else [node]:
        if isinstance(holder, dict):
            yield holder
            for name in _HOLD_COUNTS:
                yield from _holders(holder.get(name))


def _split(reply: bytes) -> tuple[bytes, bytes]:
    """What stands before an event's JSON, and the JSON."""
    if reply.startswith((b"{", b"[")):
        return b"", reply
    before, mark, text = reply.partition(b"data: ")
    return before + mark, text


def _without_logprobs(entry: dict[str, Any]) -> Any:
    """Being Python, this also lets the loop run while a thread parses a large reply."""
    return None if "logprob" in entry or "prob" in entry else entry


def _counts(reply: bytes) -> dict[str, int]:
    try:
        parsed = json.loads(_split(reply)[1], object_hook=_without_logprobs)
    except (ValueError, RecursionError):
        return {}
    pairs = (pair for holder in _holders(parsed) for pair in holder.items())
    return {name: count for name, count in pairs if type(count) is int}


def _first(counts: Mapping[str, int], names: tuple[str, ...]) -> int | None:
    return next((counts[name] for name in names if name in counts), None)


def _shifted(reply: bytes, counts: Mapping[str, int], changes: Mapping[str, int]) -> bytes:
    if not any(changes.get(name) for name in counts):
        return reply
    before, text = _split(reply)
    parsed = json.loads(text)
    for holder in _holders(parsed):
        for name in (name for name in changes if type(holder.get(name)) is int):
            holder[name] = max(holder[name] + changes[name], 0)
    written = json.dumps(parsed, separators=(",", ":"), ensure_ascii=False)
    return before + written.encode(errors="backslashreplace") + text[len(text.rstrip()) :]


def generated(reply: bytes) -> int | None:
    return _first(_counts(reply), _GENERATED)


def after_continuing(reply: bytes, tokens: int, read_as: int) -> bytes:
    """The first `tokens` of the reply were sent as `read_as` more tokens of the prompt."""
    counts = _counts(reply)
    changes = dict.fromkeys(_GENERATED, tokens) | dict.fromkeys(_PROMPT, -read_as)
    changes["total_tokens"] = tokens - read_as
    if (prompt := _first(counts, _PROMPT)) is not None:
        too_many = (_first(counts, _CACHED) or 0) - (prompt - read_as)
        changes |= dict.fromkeys(_CACHED, -max(too_many, 0))
    return _shifted(reply, counts, changes)


def cached(reply: bytes) -> int | None:
    return _first(_counts(reply), _CACHED) if b'"cache' in reply else None


def after_priming(reply: bytes, tokens: int) -> bytes:
    """These tokens were in the cache only because they had just been computed for this request."""
    if not tokens or b'"cache' not in reply:
        return reply
    counts = _counts(reply)
    tokens = min(tokens, _first(counts, _CACHED) or 0)
    # Anthropic's input_tokens leaves the cached ones out, where others take them in.
    computed = ("prompt_n", "input_tokens" if "cache_read_input_tokens" in counts else "")
    changes = dict.fromkeys(_CACHED, -tokens) | dict.fromkeys(computed, tokens)
    return _shifted(reply, counts, changes)


def count_prompt(reply: bytes) -> bool:
    """Add a reply's prompt to the gateway's totals. False if it does not tell."""
    counts = _counts(reply) if b'"cache' in reply else {}
    reused, prompt = _first(counts, _CACHED), _first(counts, _PROMPT)
    if reused is None or prompt is None:
        return False
    computed = prompt if "cache_read_input_tokens" in counts else max(prompt - reused, 0)
    events.count_prompt_tokens(reused=reused, computed=computed)
    return True
