"""Rewrites a GBNF grammar so that alternatives read their common start only once.

`term "+" sum | term` becomes `term ("+" sum | )`, which allows the same texts with one stack.
"""

import re
from collections import Counter, defaultdict
from itertools import islice

from fixserve_patches.shared.grammar.bounds import TOKEN, is_repetition
from fixserve_patches.shared.grammar.rules import bodies_of

# Each item is the text of a symbol or a group, with its repetition.
Items = tuple[str, ...]

_MAX_BRANCHINGS = 50
_MAX_INLINED_CHARACTERS = 2**18


def factored(grammar: str) -> str:
    """Return the rewritten grammar. One with a syntax error stays as it is."""
    if not _begins_with_a_rule(grammar):
        return grammar
    try:
        rules = {name: _read(body) for name, body in bodies_of(grammar)}
    except ValueError:
        return grammar
    room = _MAX_INLINED_CHARACTERS
    lines = []
    for name, alternatives in rules.items():
        if room > 0:
            room -= sum(len(str(rules[each])) for each in _whole_rules(alternatives, rules))
        body = _inlined(alternatives, rules) if room > 0 else alternatives
        lines.append(f"{name} ::= {_joined(body)}\n")
    return "".join(lines)


def _begins_with_a_rule(grammar: str) -> bool:
    tokens = (token for token in TOKEN.finditer(grammar) if not token["skip"])
    first_two = list(islice(tokens, 2))
    return len(first_two) == 2 and grammar.startswith("::=", first_two[1].start())


def _read(tokens: list[re.Match[str]]) -> list[Items]:
    """Return the alternatives of a rule, with the groups in them rewritten."""
    groups: list[list[list[str]]] = [[[]]]
    for token in tokens:
        text = token.group()
        sequence = groups[-1][-1]
        if token["item"]:
            sequence.append(text)
        elif text == "(":
            groups.append([[]])
        elif text == "|":
            groups[-1].append([])
        elif text == ")" and len(groups) > 1:
            inner = _joined([tuple(items) for items in groups.pop()])
            groups[-1][-1].append(f"({inner})")
        elif sequence and is_repetition(token):
            sequence[-1] += text
        elif text.strip():
            raise ValueError(text)
    if len(groups) > 1:
        raise ValueError("(")
    return [tuple(items) for items in groups[0]]


def _whole_rules(alternatives: list[Items], rules: dict[str, list[Items]]) -> list[str]:
    """Return the names of the rules that are a whole alternative."""
    return [items[0] for items in alternatives if len(items) == 1 and items[0] in rules]


def _inlined(alternatives: list[Items], rules: dict[str, list[Items]]) -> list[Items]:
    """Spell out each alternative that is one rule, if that begins as another alternative does."""
    starts = {
        name: {each[:1] for each in rules[name]} for name in _whole_rules(alternatives, rules)
    }
    counts = Counter(items[:1] for items in alternatives)
    counts.update(start for found in starts.values() for start in found)
    shared: dict[Items, list[Items]] = {
        (name,): rules[name]
        for name, found in starts.items()
        if counts[(name,)] == 1 and any(counts[start] > 1 for start in found)
    }
    return [each for items in alternatives for each in shared.get(items, [items])]


def _joined(alternatives: list[Items], branchings: int = 0) -> str:
    """Return the text of alternatives, in which those with a common start share it."""
    by_start: dict[Items, list[Items]] = defaultdict(list)
    for items in dict.fromkeys(alternatives):
        by_start[items[:1] if branchings < _MAX_BRANCHINGS else items].append(items)
    texts = []
    for group in by_start.values():
        if len(group) == 1:
            texts.append(" ".join(group[0]) or '""')
            continue
        common = 1
        while len({items[common : common + 1] for items in group}) == 1:
            common += 1
        endings = _joined([items[common:] for items in group], branchings + 1)
        texts.append(f"{' '.join(group[0][:common])} ({endings})")
    return " | ".join(texts)
