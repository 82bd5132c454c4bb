"""Derives the syntax of calls from how a template writes some sample calls."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from fixserve_patches.shared.tool_calls.cursor import ParsedCall
from fixserve_patches.shared.tool_calls.escaping import Escaping
from fixserve_patches.shared.tool_calls.forms import (
    ID,
    KEY,
    NAME,
    TAG,
    TYPE,
    Closing,
    Form,
    pieces,
    visible_pieces,
)
from fixserve_patches.shared.tool_calls.samples import shared_end, shared_start
from fixserve_patches.shared.tool_calls.syntax import Framed, JsonKeys
from fixserve_patches.shared.tool_calls.tagged import ArgumentTags

SAMPLE_NAME = "probe_tool"
_SAMPLE_ID_PREFIX = "probe0id"
# The last is there for templates that mark the type of a value.
ARGUMENTS = {"first_key": "first value", "second_key": "second value", "third_key": 7531}
SAMPLE_CALLS = [ParsedCall(SAMPLE_NAME, ARGUMENTS, f"{_SAMPLE_ID_PREFIX}{n}") for n in range(2)]
# Kimi's models make up such an id, and some of their templates write only that.
CALLS_WITH_NAMED_IDS = [
    ParsedCall(SAMPLE_NAME, ARGUMENTS, f"functions.{SAMPLE_NAME}:{number}") for number in range(2)
]
_VALUES = re.compile("|".join(map(str, ARGUMENTS.values())))


class _Parts(NamedTuple):
    """The text `before` the first call's arguments, `between` two calls', and `after` the last."""

    before: str
    between: str | None
    after: str


def candidates(one: str, two: str, escaping: Escaping) -> Iterator[Framed]:
    """Yield the syntaxes that the samples may be in.

    `one` is a sample call as the template writes it. `two` is two calls, or empty if the template
    does not write two.
    """
    values = list(_json_in(one))
    if not values:
        yield from _tagged(one, two, escaping)
        return
    sample = values[0]
    pair = list(_json_in(two))
    between = two[pair[0].end : pair[1].start] if len(pair) > 1 else None
    parts = _Parts(one[: sample.start], between, one[sample.end :])
    if sample.value != ARGUMENTS:
        entry = sample.value[0] if isinstance(sample.value, list) else sample.value
        yield _framed(parts, keys=JsonKeys(_key_of(entry, SAMPLE_NAME), _key_of(entry, ARGUMENTS)))
    elif SAMPLE_NAME in parts.before:
        yield _framed(parts)


def _with_slots(text: str) -> str:
    text = re.sub(rf"{_SAMPLE_ID_PREFIX}\d", ID, text.replace(SAMPLE_NAME, NAME))
    return re.sub("|".join(ARGUMENTS), KEY, text)


def _framed(
    parts: _Parts, keys: JsonKeys | None = None, tags: ArgumentTags | None = None
) -> Framed:
    before = _with_slots(parts.before)
    head = before
    between = None
    if parts.between is not None:
        # A call's number is the only part of its head that differs.
        leading_on = re.sub(r"\b\d+\b", "0", _with_slots(parts.between))
        before = re.sub(r"\b\d+\b", "0", before)
        head = shared_end(before, leading_on)
        between = Closing(leading_on.removesuffix(head))
    if keys:  # its name is in the object, so a model may leave it out before that
        head = head.replace(NAME, ID)
        before = before.replace(NAME, ID)
    own_tag = re.search(rf"(?<=\S)(?:{TAG.pattern}){ID}", head)
    return Framed(
        section=Form(before.removesuffix(head).strip()),
        head=Form(head.strip()),
        between=between,
        closing=Closing(parts.after),
        tags=tags,
        keys=keys,
        id_part=own_tag[0] if own_tag else "",
    )


def _key_of(entry: Any, value: object) -> str:
    return next((key for key in entry if entry[key] == value), "")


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


def _tagged(one: str, two: str, escaping: Escaping) -> Iterator[Framed]:
    """Yield the syntax in which each argument stands between tags, if the sample has that form."""
    gaps = _VALUES.split(_with_slots(one))
    if len(gaps) != len(ARGUMENTS) + 1:
        return
    before_first, before_text, before_number, after_last = gaps

    # Between two values, the markup that ends one meets the markup that begins the next.
    only_the_key = shared_end(before_first, before_text).lstrip().removeprefix(">")
    only_the_end = before_text.removesuffix(only_the_key)
    value_end = shared_start(only_the_end, after_last).rstrip()
    key = before_text.removeprefix(value_end)
    head = before_first.removesuffix(key.lstrip())
    rest = after_last.removeprefix(value_end)
    end = _start_that_differs(rest, key)
    key_form, string_type = _with_type(key, before_number.removeprefix(value_end))

    gaps_of_two = _VALUES.split(_with_slots(two))
    between = None
    if len(gaps_of_two) == 2 * len(ARGUMENTS) + 1:
        gap = gaps_of_two[len(ARGUMENTS)]
        between = gap.removeprefix(value_end + end).removesuffix(key.lstrip())
    parts = _Parts(head, between, rest.removeprefix(end))
    tags = ArgumentTags(
        head=_framed(parts).head,
        key=key_form,
        value_end=value_end.strip(),
        ends=(Form(end),),
        padding=(key[len(key.rstrip()) :], value_end[: -len(value_end.lstrip())]),
        string_type=string_type,
        escaping=escaping,
    )
    if KEY in key and NAME in head and value_end and end.strip():
        yield _framed(parts, tags=tags)


def _start_that_differs(text: str, other: str) -> str:
    """Return a text up to its first piece that another one does not have in that place."""
    space = text[: len(text) - len(text.lstrip())]
    shared = shared_start(text.lstrip(), other.lstrip())
    return space + shared + "".join(pieces(text.lstrip().removeprefix(shared))[:1])


def _with_type(of_a_text: str, of_a_number: str) -> tuple[Form, str | None]:
    """Return the form of a key, and the word in it that marks a string, if there is one."""
    differing = [piece for piece in visible_pieces(of_a_text) if piece not in pieces(of_a_number)]
    if len(differing) != 1:
        return Form(of_a_text), None
    start = shared_start(of_a_text, of_a_number)
    return Form(start + TYPE + of_a_text.removeprefix(start + differing[0])), differing[0]
