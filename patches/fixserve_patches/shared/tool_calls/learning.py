"""Derives the syntax of calls from how a template writes some sample calls."""

import json
import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from fixserve_patches.shared.tool_calls.syntax import NAME, Framed, Syntax, Tagged, WholeJson

SAMPLE_NAME = "probe_tool"
# The id of each sample call is this and a digit.
SAMPLE_ID_PREFIX = "probe0id"
# The last is there for templates that mark the type of a value.
ARGUMENTS = {"first_key": "first value", "second_key": "second value", "third_key": 7531}
TAG = re.compile(r"<[^<>\s=]+>|\[/?[A-Z_]+\]")
_PIECE = re.compile(rf"{TAG.pattern}|\s+|\w+|.", re.S)
_ID_PATTERN = r"[^\s<\[]*"

_AN_OBJECT_FOLLOWS = r"(?=\{)"
_JSON_FOLLOWS = r"(?=[\[{])"


def pieces(text: str) -> list[str]:
    """Split a text into tags, words, runs of whitespace and single other characters."""
    return _PIECE.findall(text)


def shared_start(first: str, second: str) -> str:
    """Return the common prefix of two texts, in whole tags and words."""
    return "".join(_shared(pieces(first), pieces(second)))


def shared_end(first: str, second: str) -> str:
    """Return the common suffix of two texts, in whole tags and words."""
    backwards = _shared(pieces(first)[::-1], pieces(second)[::-1])
    return "".join(reversed(backwards))


def _shared(first: list[str], second: list[str]) -> list[str]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return [piece for piece, _ in pairs]


def _visible_pieces(text: str) -> list[str]:
    return [piece for piece in pieces(text) if not piece.isspace()]


def _pattern(text: str) -> str:
    """Return a pattern for the text with any spacing, and any name, id or number in it."""
    parts: list[str] = []
    for index, piece in enumerate(_visible_pieces(text)):
        if piece == SAMPLE_NAME:
            parts.append(NAME)
        elif piece.isdigit():
            parts.append(r"\d+")
        elif not piece.startswith(SAMPLE_ID_PREFIX):
            parts.append(re.escape(piece))
        elif index > 1:  # the id has a tag of its own, and models leave both out
            parts[-1] = f"(?:{parts[-1]}"
            parts.append(f"{_ID_PATTERN})?")
        else:
            parts.append(_ID_PATTERN)
    return "".join(rf"\s*{part}" for part in parts)


def _optional(text: str) -> re.Pattern[str]:
    """Return a pattern for as much of the text as there is. The end of a turn may cut off some."""
    return re.compile("".join(rf"(?:\s*{re.escape(piece)})?" for piece in _visible_pieces(text)))


def _opening(head: str) -> str:
    """Return the first tag or word of what stands before a sample call's name or id."""
    fixed = re.split(f"{SAMPLE_NAME}|{SAMPLE_ID_PREFIX}", head)[0].strip()
    tag = TAG.match(fixed)
    return tag[0] if tag else re.split(r"\s", fixed)[0]


def candidates(one: str, two: str) -> Iterator[Syntax]:
    """Yield the syntaxes that the samples may be in.

    `one` is a sample call as the template writes it. `two` is two calls, or empty if the template
    does not write two.
    """
    values = list(_json_in(one))
    if not values:
        yield from _tagged(one, two)
        return
    sample = values[0]
    before = one[: sample.start]
    closing = _optional(one[sample.end :])
    pair = list(_json_in(two))
    between = two[pair[0].end : pair[1].start] if len(pair) > 1 else None
    if sample.value == ARGUMENTS:  # the name stands outside the JSON
        first = _head(before, _AN_OBJECT_FOLLOWS)
        following = _head(between, _AN_OBJECT_FOLLOWS)
        if first and SAMPLE_NAME in before:
            yield Framed(_opening(before), first, following, closing)
        return
    entry = sample.value[0] if isinstance(sample.value, list) else sample.value
    name_key = _key_of(entry, SAMPLE_NAME)
    arguments_key = _key_of(entry, ARGUMENTS)
    first = _head(before, _JSON_FOLLOWS)
    following = _head(between, _JSON_FOLLOWS)
    assert first is not None
    yield WholeJson(_opening(before), first, following, closing, name_key, arguments_key)


def _key_of(entry: Any, value: object) -> str:
    return next((key for key in entry if entry[key] == value), "")


def _head(text: str | None, body: str) -> re.Pattern[str] | None:
    """Return a pattern for what leads up to a call's body, unless it has the name twice."""
    if text is None or text.count(SAMPLE_NAME) > 1:
        return None
    return re.compile(rf"{_pattern(text)}\s*{body}")


class _JsonValue(NamedTuple):
    start: int
    end: int
    value: Any


def _json_in(text: str) -> Iterator[_JsonValue]:
    """Yield the outermost JSON values that hold the sample's arguments."""
    end = 0
    for bracket in re.finditer(r"[\[{]", text):
        if bracket.start() >= end:
            try:
                value, after = json.JSONDecoder().raw_decode(text, bracket.start())
            except ValueError:
                continue
            if json.dumps(ARGUMENTS) in json.dumps(value):
                end = after
                yield _JsonValue(bracket.start(), end, value)


def _tagged(one: str, two: str) -> Iterator[Syntax]:
    """Yield the syntax in which each argument stands between tags, if the sample has that form."""
    # The markup is what is left between the name, the keys and the values of the sample.
    words = [SAMPLE_NAME]
    for key, value in ARGUMENTS.items():
        words += [key, str(value)]
    any_word = "|".join(words)
    gaps = re.split(any_word, one)
    if len(gaps) != len(words) + 1:
        return
    before_name, after_name, before_text, between, _, _, before_number, after_last = gaps

    # Between two arguments, the markup that ends a value meets the markup that starts a key.
    shared_key_start = shared_end(after_name, between)
    value_end = shared_start(between.removesuffix(shared_key_start.lstrip()), after_last).rstrip()
    key_start = between.removeprefix(value_end)
    name_end = after_name.rstrip().removesuffix(key_start.strip())
    closing = after_last.removeprefix(value_end)

    closing_tag = TAG.match(closing.lstrip())
    end = _pattern(closing_tag[0]) if closing_tag else r"\s*$"
    key_or_end_follows = f"(?={_pattern(key_start)}|{end})"
    # Whitespace that the template puts around a value is not part of it.
    space_before = re.escape(_trailing_space(before_text))
    space_after = re.escape(_leading_space(value_end))
    key_end = f"(?:{_pattern(before_text)}|{_pattern(before_number)})"
    key_pattern = rf"{_pattern(key_start)}\s*(?P<key>[^\s<>\"]+?){key_end}(?:{space_before})?"
    value_end_pattern = f"(?:{space_after})?{re.escape(value_end.strip())}{key_or_end_follows}"

    def head(before: str) -> re.Pattern[str]:
        return re.compile(_pattern(before + SAMPLE_NAME + name_end) + key_or_end_follows)

    following = None
    gaps_of_two = re.split(any_word, two)
    if len(gaps_of_two) > 2 * len(words):
        between_calls = gaps_of_two[len(words)]
        following = head(between_calls.removeprefix(value_end))
    yield Tagged(
        opening=_opening(before_name),
        first=head(before_name),
        following=following,
        closing=_optional(closing),
        key=re.compile(key_pattern),
        value_end=re.compile(value_end_pattern),
        end=re.compile(end),
    )


def _leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def _trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]
