"""Says why llama.cpp would not parse a grammar. Some builds only log that, and drop it.

This reader follows the parser of those builds exactly, with its rules for line ends, names and left
recursion. Unlike the one in `rules.py` it does not spell out bounds, so it has no limit on size.
"""

import graphlib
import re
from collections.abc import Iterator
from itertools import chain

from fixserve_patches.shared.grammar.bounds import GrammarError

_ESCAPE = r"""\\(?: x[0-9a-fA-F]{2} | u[0-9a-fA-F]{4} | U[0-9a-fA-F]{8} | [trn\\"\[\]] )"""
_SPACE = r"[ \t\r\n]*"
_TOKEN = re.compile(
    rf"""
      (?P<space> [ \t]+ | \#[^\r\n]* )
    | (?P<newline> [\r\n] )
    | (?P<empty> "" | \[\^?\] )
    | (?P<text> "(?: {_ESCAPE} | [^"\\] )*" | \[(?: {_ESCAPE} | [^\]\\] )*\] | \. )
    | (?P<token> !?<(?: \[[0-9]+\] | (?!\[)[^>]* )> )
    | (?P<name> [A-Za-z0-9-]+ )
    | (?P<repeat> [*+?] | \{{ {_SPACE} (?P<low>[0-9]+) {_SPACE}
        (?: (?P<comma>,) {_SPACE} (?: (?P<high>[0-9]+) {_SPACE} )? )? \}} )
    | (?P<mark> ::= | [()|] )
    """,
    re.VERBOSE,
)

# The server's own rules grow with the square of this.
_MAX_STACKED = 16

# A symbol is the name of a rule, or None for anything that reads text.
Alternative = list[str | None]
Rules = dict[str, list[Alternative]]


def check_grammar(grammar: str) -> set[str]:
    """Raise GrammarError unless llama.cpp would parse the grammar.

    Return the tokens that it names, such as `<think>`, which only the server can check.
    """
    reader = _Reader(grammar)
    rules = reader.read()
    if "root" not in rules:
        raise GrammarError("it has no rule called root")
    _check_all_defined(rules)
    _check_no_left_recursion(rules)
    return reader.named_tokens


def _check_all_defined(rules: Rules) -> None:
    for alternatives in rules.values():
        for symbol in chain.from_iterable(alternatives):
            if symbol is not None and symbol not in rules:
                raise GrammarError(f"the rule {symbol[:40]} is used but not defined")


def _check_no_left_recursion(rules: Rules) -> None:
    may_be_empty = {name for name, rule in rules.items() if [] in rule}
    edges = {name: _leftmost(rule, may_be_empty) for name, rule in rules.items()}
    try:
        graphlib.TopologicalSorter(edges).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        name = cycle[0].partition(" ")[0]  # a group's rule is named after the rule that holds it
        raise GrammarError(f"the rule {name[:40]} can begin with itself; rewrite it") from None


def _leftmost(rule: list[Alternative], may_be_empty: set[str]) -> Iterator[str]:
    """Yield the rules that a rule can begin with."""
    for alternative in rule:
        for symbol in alternative:
            if symbol is None:
                break
            yield symbol
            if symbol not in may_be_empty:
                break


class _Reader:
    def __init__(self, grammar: str) -> None:
        self._grammar = grammar
        self._at = 0
        self._rules: Rules = {}
        self.named_tokens: set[str] = set()

    def read(self) -> Rules:
        while (token := self._next(across_lines=True)) is not None:
            sign = self._next(across_lines=False) if token["name"] else None
            if sign is None or sign.group() != "::=":
                raise self._error("a rule must begin with its name and ::=")
            self._rules[token.group()] = self._body(token.group())
        return self._rules

    def _next(self, *, across_lines: bool) -> re.Match[str] | None:
        while self._at < len(self._grammar):
            token = _TOKEN.match(self._grammar, self._at)
            if token is None:
                raise self._error("there is a stray sign, a bad escape, or a quote left open")
            self._at = token.end()
            if not (token["space"] or (token["newline"] and across_lines)):
                return token
        return None

    def _body(self, name: str) -> list[Alternative]:
        groups: list[list[Alternative]] = [[[]]]
        # A line end does not end the rule at its start, after a `|`, or inside a group.
        goes_on = True
        item_size = 0
        while token := self._next(across_lines=goes_on or len(groups) > 1):
            text = token.group()
            sequence = groups[-1][-1]
            goes_on = False
            if token["newline"]:
                break
            if token["repeat"]:
                if not item_size or (len(groups) == 1 and re.search(r"[\r\n]", text)):
                    raise self._error("a repetition must follow an item, on its line")
                item_size = self._repeat(name, sequence, item_size, token)
                continue
            item_size = 0 if token["empty"] or text in ("(", "|") else 1
            if text == "(":
                groups.append([[]])
            elif text == "|":
                groups[-1].append([])
                goes_on = True
            elif text == ")" and len(groups) > 1:
                group = self._add(name, groups.pop())
                groups[-1][-1].append(group)
            elif token["mark"]:
                raise self._error(f"{text} is out of place")
            elif item_size:
                sequence.append(token["name"])
                if token["token"]:
                    self.named_tokens.add(text)
        if len(groups) > 1:
            raise self._error("a bracket is left open")
        return groups[0]

    def _repeat(self, name: str, sequence: Alternative, size: int, token: re.Match[str]) -> int:
        """Spell out a repetition of the last `size` symbols, as far as left recursion can tell.

        Return how many symbols stand in their place, which a further repetition takes in.
        """
        text = token.group()
        item = sequence[-size:]
        low = 1 if text == "+" else int(token["low"] or 0)
        endless = text in "*+" or bool(token["comma"] and not token["high"])
        if not low:
            del sequence[-size:]
            size = 0
        if endless or text == "?" or int(token["high"] or 0) > low:
            more = self._add(name, [item, []])
            if endless:
                item.append(more)
            sequence.append(more)
            size += 1
        if size > _MAX_STACKED:
            raise self._error(f"over {_MAX_STACKED} repetitions follow each other; leave them out")
        return size

    def _add(self, owner: str, alternatives: list[Alternative]) -> str:
        name = f"{owner} {self._at}"
        self._rules[name] = alternatives
        return name

    def _error(self, why: str) -> GrammarError:
        line = self._grammar.count("\n", 0, max(self._at - 1, 0)) + 1
        return GrammarError(f"on line {line}, {why}")
