"""Rewrites large repetition bounds into rules that mean exactly the same.

llama.cpp refuses a bound of 2000 or more, or drops it in silence, depending on the build.
"""

import re

MAX_BOUND = 100_000
# The native parser recurses once for each level, on a thread's stack.
MAX_NESTING = 1000
_NATIVE_LIMIT = 2000
_BLOCK = 400

_TOKEN = re.compile(
    r"""
      (?P<skip> \s+ | \#[^\r\n]* )
    | (?P<item> "(?:\\.|[^"\\])*" | \[(?:\\.|[^\]\\])*\] | !?<[^>]*> | [A-Za-z0-9_-]+ | \. )
    | (?P<bound> \{ \s* (?P<low>[0-9]+) \s* (?P<comma>,)? \s* (?P<high>[0-9]*) \s* \} )
    | (?P<other> . )
    """,
    re.VERBOSE | re.DOTALL,
)
_COMMENTS_IN_BOUND = re.compile(r"\{[^}]*#")


class GrammarError(ValueError):
    pass


def expand_large_bounds(grammar: str) -> str:
    """Return the grammar unchanged if it has no large bound. Syntax is for the server to judge."""
    if "\0" in grammar:  # the native parser would stop reading there
        raise GrammarError(r"it holds a NUL character; write that as \x00")
    stem = "bound"
    while stem in grammar:
        stem += "x"
    pieces: list[str] = []
    rules: list[str] = []
    opened: list[int] = []
    item_start: int | None = None
    for token in _TOKEN.finditer(grammar):
        text = token.group()
        if token["item"]:
            item_start = len(pieces)
        elif text == "(":
            opened.append(len(pieces))
            if len(opened) > MAX_NESTING:
                raise GrammarError(f"it nests over {MAX_NESTING} deep; use a bound such as {{0,9}}")
        elif text == ")":
            item_start = opened.pop() if opened else None
        elif text == "{" and _COMMENTS_IN_BOUND.match(grammar, token.start()):
            raise GrammarError("a bound holds a comment; move the comment out")
        elif token["bound"] and item_start is not None and (bound := _large_bound(token)):
            name = f"{stem}{len(rules)}"
            rules += _repetition_rules(name, "".join(pieces[item_start:]), *bound)
            del pieces[item_start:]
            text = f" {name} "
        pieces.append(text)
    return "\n".join(["".join(pieces), *rules, ""]) if rules else grammar


def _large_bound(token: re.Match[str]) -> tuple[int, int | None] | None:
    low = _number(token["low"])
    high = _number(token["high"]) if token["high"] else None if token["comma"] else low
    if high is not None and high < low:
        raise GrammarError(f"the bound {{{low},{high}}} is empty; put the smaller number first")
    return (low, high) if max(low, high or 0) >= _NATIVE_LIMIT else None


def _number(digits: str) -> int:
    if len(digits) > 20 or int(digits) > MAX_BOUND:
        raise GrammarError(f"it has a repetition bound over {MAX_BOUND}; lower it or leave it out")
    return int(digits)


def _repetition_rules(name: str, item: str, low: int, high: int | None) -> list[str]:
    """Count in blocks, so that at any point only two readings are open."""
    one, block = f"{name}-one", f"{name}-block"
    rules = [f"{one} ::= ({item}\n)", f"{block} ::= {one}{{{_BLOCK}}}"]
    parts = [block] * (low // _BLOCK) + [one] * (low % _BLOCK)
    if high is None:
        parts.append(f"{one}*")
    elif high > low:
        blocks, left = divmod(high - low, _BLOCK)
        rules.append(f"{name}-part ::= {one}{{0,{_BLOCK - 1}}}")
        rules.append(f"{name}-upto0 ::= " + (f"{one}{{0,{left}}}" if left else '""'))
        rules += (
            f"{name}-upto{count} ::= {block} {name}-upto{count - 1} | {name}-part"
            for count in range(1, blocks + 1)
        )
        parts.append(f"{name}-upto{blocks}")
    return [*rules, f"{name} ::= {' '.join(parts)}"]
