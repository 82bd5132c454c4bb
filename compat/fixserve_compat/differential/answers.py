"""Reduces a reply of any route to what two servers must agree on."""

import http.client
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

# Ids, clocks, and what depends on the cache or on the process.
_VOLATILE = re.compile(
    r"(.*_)?id|id_slot|created(_at)?|completed_at|timings|system_fingerprint|media_marker"
    r"|(.*_)?cache(d|_.*)?|cached_tokens|sequence_number|generation_settings|peak_memory|.*_tps"
)
# A stream sends these in pieces, and where it cuts them means nothing.
_TEXTS = ("content", "text", "delta", "arguments", "partial_json", "reasoning_content", "reasoning")
_ROUNDING = 2e-3
_ENDING = re.compile(
    rb'"finish_reason": ?"|"stop": ?true|"type": ?"(message_stop|response.(in)?complete)'
)
UNFINISHED = "the stream has no end"


@dataclass(frozen=True)
class Answer:
    """`values` holds what stood at each place of the reply. No `status` means no reply."""

    status: int | None
    values: dict[str, list[Any]] = field(default_factory=dict)
    error: str = ""

    @property
    def ok(self) -> bool:
        return self.status is not None and self.status < 400 and not self.error

    def differences(self, other: "Answer") -> list[str]:
        """The places at which two replies differ."""
        places = sorted(self.values.keys() | other.values.keys())
        return [p for p in places if not _agree(self.values.get(p, []), other.values.get(p, []))]

    def describe(self, places: list[str]) -> str:
        shown = {place: str(self.values.get(place))[:80] for place in places[:3]}
        return " ".join(filter(None, (f"HTTP {self.status}", self.error[:200], str(shown or ""))))


def _agree(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(
        math.isclose(a, b, abs_tol=_ROUNDING) if type(a) is type(b) is float else a == b
        for a, b in zip(first, second, strict=True)
    )


def read_answer(response: http.client.HTTPResponse, *, sorts_logprobs: bool = False) -> Answer:
    """Read a reply. `sorts_logprobs` is for bare mlx-lm, whose order changes with rounding."""
    data, kind = response.read(), response.headers.get_content_type()
    texts = re.findall(rb"^data: ?(.*?)\r?$", data, re.M) if "event-stream" in kind else [data]
    values: dict[str, list[Any]] = defaultdict(list)
    for text in texts:
        try:
            value = json.loads(text, object_hook=_as_it_should_be if sorts_logprobs else None)
        except ValueError:
            value = {"end": text.decode()} if text == b"[DONE]" else {}
        if response.status >= 400 or (isinstance(value, dict) and value.get("error")):
            return Answer(response.status, error=text.decode(errors="replace") or "no body")
        for place, leaf in _leaves(_own_usage(_count_all_input(value)), ""):
            _add(values[place], place, leaf)
    if "event-stream" in kind and not _ENDING.search(data):
        return Answer(response.status, error=UNFINISHED)
    values["type"] = [kind]
    values["origin"] = response.headers.get_all("Access-Control-Allow-Origin", [])
    return Answer(response.status, dict(values))


def _count_all_input(value: Any) -> Any:
    """Anthropic's input_tokens leaves out those from the cache."""
    holder = value.get("message", value) if isinstance(value, dict) else None
    usage = holder.get("usage") if isinstance(holder, dict) else None
    if isinstance(usage, dict) and "cache_read_input_tokens" in usage:
        usage["input_tokens"] = usage.get("input_tokens", 0) + usage["cache_read_input_tokens"]
    return value


def _own_usage(value: Any) -> Any:
    """llama-server streams the usage of each choice as that ends, in the order of its slots."""
    choices = value.get("choices") if isinstance(value, dict) and "usage" in value else None
    if choices and len(choices) == 1 and (index := choices[0].get("index")):
        value[f"usage[{index}]"] = value.pop("usage")
    return value


def _as_it_should_be(node: dict[str, Any]) -> dict[str, Any]:
    """Sort an entry of bare mlx-lm's top_logprobs, and name its likeliest token as the written one.

    Only greedy replies are compared, so this is what `own-top-logprobs` has to make of it.
    """
    if node.keys() != {"id", "token", "logprob", "top_logprobs"} or not node["top_logprobs"]:
        return node
    likeliest = sorted(node["top_logprobs"], key=lambda entry: (-entry["logprob"], entry["id"]))
    return {**node, **likeliest[0], "top_logprobs": likeliest}


def _leaves(node: Any, place: str) -> Iterator[tuple[str, Any]]:
    if isinstance(node, list):
        for item in node:
            yield from _leaves(item, place)
    elif isinstance(node, dict):
        place += "".join(f"[{node[name]}]" for name in ("type", "index") if name in node)
        place = place.replace("[response.incomplete]", "[response.completed]")  # its status tells
        for name, value in node.items():
            # A token's id is a number.
            if not _VOLATILE.fullmatch(name) or (name == "id" and type(value) is int):
                yield from _leaves(value, f"{place}.{name}")
    elif node not in (None, ""):
        yield place, node


def _add(seen: list[Any], place: str, leaf: Any) -> None:
    if seen and isinstance(leaf, str) and place.rpartition(".")[2] in _TEXTS:
        seen[-1] += leaf
    elif seen[-1:] != [leaf] or isinstance(leaf, float):
        seen.append(leaf)
