"""Derives the syntax of calls from how a template writes some sample calls."""

import json
import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from fixserve_patches.shared.tool_calls.syntax import NAME, Framed, Syntax, Tagged, WholeJson

SAMPLE_NAME, SAMPLE_ID = "probe_tool", "probe0id0"
# The last is there for templates that mark the type of a value.
ARGUMENTS = {"first_key": "first value", "second_key": "second value", "third_key": 7531}
TAG = re.compile(r"<[^<>\s=]+>|\[/?[A-Z_]+\]")
_PIECE = re.compile(rf"{TAG.pattern}|\s+|\w+|.", re.S)
_ID = r"[^\s<\[]*"


def pieces(text: str) -> list[str]:
    return _PIECE.findall(text)


def shared_start(first: str, second: str) -> str:
    """In whole tags and words."""
    return "".join(_shared(pieces(first), pieces(second)))


def shared_end(first: str, second: str) -> str:
    return "".join(_shared(pieces(first)[::-1], pieces(second)[::-1])[::-1])


def _shared(first: list[str], second: list[str]) -> list[str]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return [piece for piece, _ in pairs]


def _pattern(text: str) -> str:
    """Matches the text with any spacing, and any name, id or number in place of the sample's."""
    solid = [piece for piece in pieces(text) if not piece.isspace()]
    parts = [
        NAME if piece == SAMPLE_NAME else r"\d+" if piece.isdigit() else re.escape(piece)
        for piece in solid
    ]
    for place in (n for n, piece in enumerate(solid) if piece.startswith(SAMPLE_ID[:-1])):
        is_tagged = place > 1  # models leave out an id that has a tag of its own
        parts[place] = f"{_ID})?" if is_tagged else _ID
        parts[place - 1] = f"(?:{parts[place - 1]}" if is_tagged else parts[place - 1]
    return "".join(rf"\s*{part}" for part in parts)


def _optional(text: str) -> re.Pattern[str]:
    """Matches as much of the text as there is. The end of a turn may have cut off some."""
    solid = (piece for piece in pieces(text) if not piece.isspace())
    return re.compile("".join(rf"(?:\s*{re.escape(piece)})?" for piece in solid))


def _opening(head: str) -> str:
    fixed = re.split(f"{SAMPLE_NAME}|{SAMPLE_ID[:-1]}", head)[0].strip()
    return tag[0] if (tag := TAG.match(fixed)) else re.split(r"\s", fixed)[0]


def candidates(one: str, two: str) -> Iterator[Syntax]:
    """`one` is a sample call as the template writes it, and `two` is two, or else empty."""
    objects = [*_json_in(one)]
    if not objects:
        yield from _tagged(one, two)
        return
    start, end, value = objects[0]
    gaps = [*_json_in(two)]
    between = two[gaps[0][1] : gaps[1][0]] if len(gaps) > 1 else None
    if value == ARGUMENTS:
        first, following = (_head(text, r"(?=\{)") for text in (one[:start], between))
        if first and SAMPLE_NAME in one[:start]:
            yield Framed(_opening(one[:start]), first, following, _optional(one[end:]))
        return
    entry = value[0] if isinstance(value, list) else value
    name_key, arguments_key = (
        next((key for key in entry if entry[key] == wanted), "")
        for wanted in (SAMPLE_NAME, ARGUMENTS)
    )
    first, following = (_head(text, r"(?=[\[{])") for text in (one[:start], between))
    assert first is not None
    closing = _optional(one[end:])
    yield WholeJson(_opening(one[:start]), first, following, closing, name_key, arguments_key)


def _head(text: str | None, body: str) -> re.Pattern[str] | None:
    is_usable = text is not None and text.count(SAMPLE_NAME) <= 1
    return re.compile(rf"{_pattern(text or '')}\s*{body}") if is_usable else None


def _json_in(text: str) -> Iterator[tuple[int, int, Any]]:
    """The outermost values that hold the sample's arguments, each with its start and its end."""
    end = 0
    for bracket in re.finditer(r"[\[{]", text):
        if bracket.start() >= end:
            try:
                value, after = json.JSONDecoder().raw_decode(text, bracket.start())
            except ValueError:
                continue
            if json.dumps(ARGUMENTS) in json.dumps(value):
                yield bracket.start(), (end := after), value


def _tagged(one: str, two: str) -> Iterator[Syntax]:
    words = [SAMPLE_NAME, *(str(word) for pair in ARGUMENTS.items() for word in pair)]
    if len(gaps := re.split("|".join(words), one)) != len(words) + 1:
        return
    before, after_name, to_text, between, _, _, to_number, after = gaps
    key_start = shared_end(after_name, between)
    value_end = shared_start(between.removesuffix(key_start.lstrip()), after).rstrip()
    key_start = between.removeprefix(value_end)
    name_end = after_name.rstrip().removesuffix(key_start.strip())
    closing = after.removeprefix(value_end)
    end = _pattern(tag[0]) if (tag := TAG.match(closing.lstrip())) else r"\s*$"
    # Space that the template puts around a value is not part of it.
    lead, trail = (
        re.escape(space) for space in (to_text[len(to_text.rstrip()) :], _indent(value_end))
    )
    marks = f"(?:{_pattern(to_text)}|{_pattern(to_number)})"
    key = rf"{_pattern(key_start)}\s*(?P<key>[^\s<>\"]+?){marks}(?:{lead})?"
    last = rf"(?:{trail})?{re.escape(value_end.strip())}(?={_pattern(key_start)}|{end})"
    body = f"(?={_pattern(key_start)}|{end})"
    first = re.compile(_pattern(before + SAMPLE_NAME + name_end) + body)
    gaps = re.split("|".join(words), two)
    gap = gaps[len(words)].removeprefix(value_end) if len(gaps) > 2 * len(words) else None
    following = None if gap is None else re.compile(_pattern(gap + SAMPLE_NAME + name_end) + body)
    patterns = map(re.compile, (key, last, end))
    yield Tagged(_opening(before), first, following, _optional(closing), *patterns)


def _indent(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]
