"""Reads and corrects the token counts in a reply, whatever its dialect."""

import re
from collections.abc import Mapping

from fixserve import events

# A quote inside a JSON string is escaped, so these match only keys.
_COUNT = re.compile(rb'(?<!\\)"([a-z_]+)":([0-9]+)(?=[,}])')
_GENERATED = (b"completion_tokens", b"output_tokens", b"tokens_predicted", b"predicted_n")
_CACHED = (b"cache_n", b"cached_tokens", b"cache_read_input_tokens")
_PROMPT = (b"prompt_tokens", b"input_tokens", b"tokens_evaluated")


def _counts(reply: bytes) -> dict[bytes, int]:
    return {name: int(count) for name, count in _COUNT.findall(reply)}


def _first(counts: Mapping[bytes, int], names: tuple[bytes, ...]) -> int | None:
    return next((counts[name] for name in names if name in counts), None)


def _shifted(reply: bytes, changes: Mapping[bytes, int]) -> bytes:
    def shift(found: re.Match[bytes]) -> bytes:
        return b'"%s":%d' % (found[1], max(int(found[2]) + changes.get(found[1], 0), 0))

    return _COUNT.sub(shift, reply)


def generated(reply: bytes) -> int | None:
    return _first(_counts(reply), _GENERATED)


def after_continuing(reply: bytes, tokens: int, read_as: int) -> bytes:
    """The first `tokens` of the reply were sent as `read_as` more tokens of the prompt."""
    counts = _counts(reply)
    changes = dict.fromkeys(_GENERATED, tokens) | dict.fromkeys(_PROMPT, -read_as)
    changes[b"total_tokens"] = tokens - read_as
    if (prompt := _first(counts, _PROMPT)) is not None:
        too_many = (_first(counts, _CACHED) or 0) - (prompt - read_as)
        changes |= dict.fromkeys(_CACHED, -max(too_many, 0))
    return _shifted(reply, changes)


def after_priming(reply: bytes, tokens: int) -> bytes:
    """These tokens were in the cache only because they had just been computed for this request."""
    if b'"cache' not in reply:
        return reply
    tokens = min(tokens, _first(_counts(reply), _CACHED) or 0)
    # Anthropic's input_tokens leaves the cached ones out, where others take them in.
    computed = (b"prompt_n", b"input_tokens" if b'"cache_read_input' in reply else b"")
    return _shifted(reply, dict.fromkeys(_CACHED, -tokens) | dict.fromkeys(computed, tokens))


def count_prompt(reply: bytes) -> bool:
    """Add a reply's prompt to the gateway's totals. False if it does not tell."""
    counts = _counts(reply) if b'"cache' in reply else {}
    reused, prompt = _first(counts, _CACHED), _first(counts, _PROMPT)
    if reused is None or prompt is None:
        return False
    computed = prompt if b"cache_read_input_tokens" in counts else max(prompt - reused, 0)
    events.count_prompt_tokens(reused=reused, computed=computed)
    return True
