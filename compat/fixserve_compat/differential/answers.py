"""Reduces a reply of any route to what two servers must agree on."""

import http.client
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fixserve_compat.differential.meaning import Meaning, read_meaning
from fixserve_compat.differential.routes import api_of, is_translated

UNFINISHED = "the stream has no end"
CONTENT_TYPE = "type"
ALLOWED_ORIGIN = "origin"

# Ids, clocks, and what depends on the cache or on the process.
_VOLATILE = re.compile(
    r"(.*_)?id|id_slot|created(_at)?|completed_at|timings|system_fingerprint|media_marker"
    r"|(.*_)?cache(d|_.*)?|cached_tokens|sequence_number|generation_settings|peak_memory|.*_tps"
)
# A stream sends these in pieces, and where it cuts them means nothing.
_STREAMED_TEXTS = ("content", "text", "arguments", "reasoning_content", "reasoning")
_ROUNDING = 2e-3
_END_OF_STREAM = re.compile(
    rb'"finish_reason": ?"|"stop": ?true|"type": ?"(message_stop|response.(in)?complete)'
)


@dataclass(frozen=True)
class Answer:
    """A server's answer. One with no `status` never came.

    `values` holds what stood at each place of the reply, such as ".usage.prompt_tokens". On a
    translated route it holds only the `meaning`, because ids, the boundaries of events and extra
    fields are the translator's own there.
    """

    status: int | None
    values: dict[str, list[Any]] = field(default_factory=dict)
    error: str = ""
    meaning: Meaning = field(default_factory=Meaning)

    @property
    def ok(self) -> bool:
        return self.status is not None and self.status < 400 and not self.error

    def differences(self, other: "Answer") -> list[str]:
        """Return the places at which two replies differ."""
        places = sorted(self.values.keys() | other.values.keys())
        return [p for p in places if not agree(self.values.get(p, []), other.values.get(p, []))]

    def describe(self, places: list[str]) -> str:
        """Return the status, any error, and the values at the first few of `places`."""
        parts = [f"HTTP {self.status}"]
        if self.error:
            parts.append(self.error[:200])
        if places:
            parts.append(str({place: str(self.values.get(place))[:120] for place in places[:3]}))
        return " ".join(parts)


def agree(first: list[Any], second: list[Any]) -> bool:
    """Return whether two lists are equal, apart from the rounding of floats."""
    return len(first) == len(second) and all(map(_is_close, first, second))


def _is_close(first: Any, second: Any) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, abs_tol=_ROUNDING)
    return bool(first == second)


def read_answer(
    response: http.client.HTTPResponse, route: str, *, sorts_logprobs: bool = False
) -> Answer:
    """Read a reply. `sorts_logprobs` is for bare mlx-lm, whose order changes with rounding."""
    data = response.read()
    if response.status >= 400:
        return Answer(response.status, error=data.decode(errors="replace") or "no body")
    content_type = response.headers.get_content_type()
    is_stream = "event-stream" in content_type
    texts = re.findall(rb"^data: ?(.*?)\r?$", data, re.M) if is_stream else [data]
    events = [_parse(text, sorts_logprobs) for text in texts]
    objects = _objects_in(events)
    try:
        meaning = Meaning() if api_of(route) == "other" else read_meaning(route, objects)
    except (ValueError, LookupError, TypeError, AttributeError) as problem:
        return Answer(response.status, error=f"the reply is malformed: {problem!r}")
    for event in objects:
        if event.get("error") or event.get("type") in ("error", "response.failed"):
            return Answer(response.status, error=json.dumps(event), meaning=meaning)
    if is_stream and not _END_OF_STREAM.search(data):
        return Answer(response.status, error=UNFINISHED, meaning=meaning)
    values = meaning.as_places() if is_translated(route) else _values_by_place(events)
    values[CONTENT_TYPE] = [content_type]
    values[ALLOWED_ORIGIN] = response.headers.get_all("Access-Control-Allow-Origin", [])
    return Answer(response.status, values, meaning=meaning)


def _parse(text: bytes, sorts_logprobs: bool) -> Any:
    try:
        return json.loads(text, object_hook=_with_sorted_logprobs if sorts_logprobs else None)
    except ValueError:
        return {"end": text.decode()} if text == b"[DONE]" else {}


def _objects_in(events: list[Any]) -> list[dict[str, Any]]:
    """Return the JSON objects of a reply. A whole one with several choices may be a list."""
    items = events[0] if events and isinstance(events[0], list) else events
    return [item for item in items if isinstance(item, dict)]


def _with_sorted_logprobs(node: dict[str, Any]) -> dict[str, Any]:
    """Sort an entry of bare mlx-lm's top_logprobs, and name its likeliest token as the written one.

    Only greedy replies are compared, so this is what `own-top-logprobs` has to make of it.
    """
    if node.keys() != {"id", "token", "logprob", "top_logprobs"} or not node["top_logprobs"]:
        return node
    likeliest = sorted(node["top_logprobs"], key=lambda entry: (-entry["logprob"], entry["id"]))
    return {**node, **likeliest[0], "top_logprobs": likeliest}


def _values_by_place(events: list[Any]) -> dict[str, list[Any]]:
    values: dict[str, list[Any]] = defaultdict(list)
    for event in events:
        for place, leaf in _leaves(_with_usage_by_choice(event), ""):
            _add_leaf(values[place], place, leaf)
    return dict(values)


def _with_usage_by_choice(event: Any) -> Any:
    """Name a usage after its choice. llama-server streams these in the order of its slots."""
    if not isinstance(event, dict) or "usage" not in event:
        return event
    choices = event.get("choices") or []
    index = choices[0].get("index") if len(choices) == 1 else None
    if index:
        event[f"usage[{index}]"] = event.pop("usage")
    return event


def _leaves(node: Any, place: str) -> Iterator[tuple[str, Any]]:
    """Yield each value that is neither volatile nor empty, with its place."""
    if isinstance(node, list):
        for item in node:
            yield from _leaves(item, place)
    elif isinstance(node, dict):
        if node.get("object") != "model":  # whose type only Anthropic's list has
            place += "".join(f"[{node[name]}]" for name in ("type", "index") if name in node)
        for name, value in node.items():
            is_token_id = name == "id" and type(value) is int
            if is_token_id or not _VOLATILE.fullmatch(name):
                yield from _leaves(value, f"{place}.{name}")
    elif node not in (None, ""):
        yield place, node


def _add_leaf(seen: list[Any], place: str, leaf: Any) -> None:
    """Join the pieces of a text, and keep only once a value that each event repeats."""
    if seen and isinstance(leaf, str) and place.rpartition(".")[2] in _STREAMED_TEXTS:
        seen[-1] += leaf
    elif seen[-1:] != [leaf] or isinstance(leaf, float):
        seen.append(leaf)
