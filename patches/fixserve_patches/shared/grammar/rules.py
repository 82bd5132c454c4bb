"""Reads a GBNF grammar into the rules that llama.cpp makes of it.

This reader is for the limits, on every build. It passes over errors of syntax, which differ between
builds and are for the server to refuse. `syntax.py` has the strict reader.
"""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from fixserve_patches.shared.grammar.bounds import TOKEN, GrammarError, is_repetition, repetition_of

MAX_SYMBOLS = 500_000

_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


@dataclass(frozen=True)
class Terminal:
    """A symbol that reads one character: any in the `ranges`, or else any outside them."""

    ranges: tuple[tuple[int, int], ...]
    is_negated: bool = False

    def reads(self, character: int) -> bool:
        return any(low <= character <= high for low, high in self.ranges) != self.is_negated

    def reads_nothing(self) -> bool:
        """Return whether no text can match it. llama.cpp takes a NUL for the end of a token."""
        if not self.is_negated:
            return not any(max(low, 1) <= min(high, sys.maxunicode) for low, high in self.ranges)
        first_free = 1
        for low, high in sorted(self.ranges):
            if low <= first_free:
                first_free = max(first_free, high + 1)
        return first_free > sys.maxunicode


# A string is the name of a rule.
Symbol = str | Terminal
Alternative = list[Symbol]


class Rules:
    """Holds the `alternatives` of each rule. Groups and repetitions have rules of their own.

    `written` names those that stand in the text, as rules or as groups.
    """

    def __init__(self, grammar: str) -> None:
        self.alternatives: dict[str, list[Alternative]] = {}
        self.written: list[str] = []
        self._size = 0
        for name, body in bodies_of(grammar):
            self.alternatives[name] = self._read_body(body)
            self.written.append(name)

    def used_by(self, root: str) -> set[str]:
        """Return the names of the rules that one can lead to, its own among them."""
        found = {root}
        todo = [root]
        while todo:
            for alternative in self.alternatives.get(todo.pop(), ()):
                new = {symbol for symbol in alternative if isinstance(symbol, str)} - found
                found |= new
                todo += new
        return found

    def _read_body(self, tokens: list[re.Match[str]]) -> list[Alternative]:
        groups: list[list[Alternative]] = [[[]]]
        item_start = 0
        for token in tokens:
            text = token.group()
            sequence = groups[-1][-1]
            if token["item"]:
                item_start = len(sequence)
                sequence += symbols_of(text)
                self._count(len(sequence) - item_start)
            elif text == "(":
                groups.append([[]])
                item_start = 0
            elif text == "|":
                groups[-1].append([])
                item_start = 0
            elif text == ")" and len(groups) > 1:
                group = self._add(groups.pop())
                self.written.append(group)
                item_start = len(groups[-1][-1])
                groups[-1][-1].append(group)
            elif is_repetition(token):
                item = sequence[item_start:]
                low, high = repetition_of(token)
                sequence[item_start:] = self._repeated(item, low, high)
        return groups[0]

    def _repeated(self, item: Alternative, low: int, high: int | None) -> Alternative:
        """Return the item `low` times, and then a chain of rules that each allow one more."""
        optional = 1 if high is None else high - low
        self._count(len(item) * low + (len(item) + 1) * optional)
        more: Alternative = []
        for _ in range(optional):
            again = [*item, *more]
            more = [self._add([again, []])]
            if high is None:
                again += more
        return item * low + more

    def _add(self, alternatives: list[Alternative]) -> str:
        name = f" {len(self.alternatives)}"  # no rule of the grammar's own has a space in its name
        self.alternatives[name] = alternatives
        return name

    def _count(self, symbols: int) -> None:
        self._size += symbols
        if self._size > MAX_SYMBOLS:
            raise GrammarError(
                f"it has over {MAX_SYMBOLS:,} symbols once its repetitions are spelled out; "
                "lower their bounds, or share them as rules"
            )


def bodies_of(grammar: str) -> Iterator[tuple[str, list[re.Match[str]]]]:
    """Yield the name of each rule, and the tokens after its `::=`."""
    tokens = [token for token in TOKEN.finditer(grammar) if not token["skip"]]
    heads = [
        place
        for place, token in enumerate(tokens[:-1])
        if token["item"] and grammar.startswith("::=", tokens[place + 1].start())
    ]
    for head, end in zip(heads, [*heads[1:], len(tokens)], strict=False):
        body_start = tokens[head + 1].start() + len("::=")
        body = [token for token in tokens[head + 1 : end] if token.start() >= body_start]
        yield tokens[head].group(), body


def symbols_of(item: str) -> Alternative:
    """Return the symbols of a quoted text, a class, a token or the name of a rule."""
    if item.startswith('"'):
        codes = map(_code_of, _CHARACTER.findall(item[1:-1]))
        return [Terminal(((code, code),)) for code in codes]
    if item.startswith("["):
        is_negated = item.startswith("[^")
        return [Terminal(_ranges_of(item[2:-1] if is_negated else item[1:-1]), is_negated)]
    if item.startswith(("<", "!<")):  # one of the model's tokens, which all count as one character
        return [Terminal(((sys.maxunicode, sys.maxunicode),), item.startswith("!"))]
    return [Terminal((), is_negated=True)] if item == "." else [item]


def _ranges_of(members: str) -> tuple[tuple[int, int], ...]:
    ranges = []
    characters = _CHARACTER.findall(members)[::-1]
    while characters:
        low = _code_of(characters.pop())
        high = low
        if len(characters) > 1 and characters[-1] == "-":
            characters.pop()
            high = _code_of(characters.pop())
        ranges.append((low, high))
    return tuple(ranges)


def _code_of(character: str) -> int:
    """Return the code point of a character, which may be written as an escape."""
    if len(character) == 1:
        return ord(character)
    if len(character) == 2:
        return ord(_ESCAPES.get(character[1], character[1]))
    return int(character[2:], 16)


def has_dead_end(item: str) -> bool:
    """Return whether a quoted text or a class holds a character that no text can match."""
    return any(isinstance(each, Terminal) and each.reads_nothing() for each in symbols_of(item))
