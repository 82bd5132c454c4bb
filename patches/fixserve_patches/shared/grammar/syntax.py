"""Says why llama.cpp would not parse a grammar. Some builds only log that, and drop it."""

import graphlib
import re
from collections.abc import Iterator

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
    """Returns the tokens that it names, such as `<think>`, which only the server can check."""
    reader = _Reader(grammar)
    rules = reader.read()
    if "root" not in rules:
        raise GrammarError("it has no rule called root")
    for symbol in (s for rule in rules.values() for choice in rule for s in choice):
        if symbol is not None and symbol not in rules:
            raise GrammarError(f"the rule {symbol[:40]} is used but not defined")
    try:
        empty = {name for name, rule in rules.items() if [] in rule}
        graphlib.TopologicalSorter({n: _leftmost(rules[n], empty) for n in rules}).prepare()
    except graphlib.CycleError as error:
        name = error.args[1][0].partition(" ")[0]
        raise GrammarError(f"the rule {name[:40]} can begin with itself; rewrite it") from None
    return reader.named_tokens


def _leftmost(rule: list[Alternative], may_be_empty: set[str]) -> Iterator[str]:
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
            if (token := _TOKEN.match(self._grammar, self._at)) is None:
                raise self._error("there is a stray sign, a bad escape, or a quote left open")
            self._at = token.end()
            if not (token["space"] or (token["newline"] and across_lines)):
                return token
        return None

    def _body(self, name: str) -> list[Alternative]:
        groups: list[list[Alternative]] = [[[]]]
        goes_on, item_size = True, 0
        while token := self._next(across_lines=goes_on or len(groups) > 1):
            text, sequence, goes_on = token.group(), groups[-1][-1], False
            if token["newline"]:
                break
            if token["repeat"]:
                if not item_size or (len(groups) == 1 and re.search("[\r\n]", text)):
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

        Returns how many symbols stand in their place, which a further repetition takes in.
        """
        text, item = token.group(), sequence[-size:]
        low = int(token["low"] or text == "+")
        endless = text in "*+" or bool(token["comma"] and not token["high"])
        if not low:
            del sequence[-size:]
            size = 0
        if endless or text == "?" or int(token["high"] or 0) > low:
            more = self._add(name, [item, []])
            item += [more] * endless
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
