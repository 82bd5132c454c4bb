"""Rewrites large repetition bounds into rules that mean exactly the same.

llama.cpp refuses a bound of 2000 or more, or drops it in silence, depending on the build.
"""

import re
import secrets

MAX_BOUND = 100_000
# The native parser recurses once for each level, on a thread's stack.
MAX_NESTING = 1000
NATIVE_LIMIT = 2000
BLOCK = 400
_MAX_ADDED_LENGTH = 8 * 2**20
SHORTHANDS: dict[str, tuple[int, int | None]] = {"*": (0, None), "+": (1, None), "?": (0, 1)}

# An item that is left open runs to the end, or else each opening would rescan the whole rest.
TOKEN = re.compile(
    r"""
      (?P<skip> \s+ | \#[^\r\n]* )
    | (?P<item> "[^"\\]*(?:\\.[^"\\]*)*"? | \[[^\]\\]*(?:\\.[^\]\\]*)*\]? | !?<[^>]*>?
        | [A-Za-z0-9_-]+ | \. )
    | (?P<bound> \{ \s* (?P<low>[0-9]+) \s* (?: (?P<comma>,) \s* (?: (?P<high>[0-9]+) \s* )? )? \} )
    | (?P<other> . )
    """,
    re.VERBOSE | re.DOTALL,
)
_COMMENTS_IN_BOUND = re.compile(r"\{[^{}#]*#")


class GrammarError(ValueError):
    """A grammar cannot be used. The message says why, as a clause, and what to change."""


def expand_large_bounds(grammar: str) -> str:
    """Return a grammar for the same texts with no large bound. Syntax is for the server to judge.

    A grammar that has no large bound is returned unchanged.
    """
    if "\0" in grammar:  # the native parser would stop reading there
        raise GrammarError(r"it holds a NUL character; write that as \x00")
    stem = "bound" if "bound" not in grammar else f"bound{secrets.token_hex(8)}x"
    pieces: list[str] = []
    new_rules: list[str] = []
    added_length = 0
    # The native parser also limits a bound times the number of rules that it makes of the item.
    # `native_rules` counts those for the grammar so far, and `item_rules` for the last item.
    native_rules = 0
    item_rules = 0
    item_start: int | None = None
    # For each open group: its index in `pieces`, and `native_rules` before it.
    open_groups: list[tuple[int, int]] = []
    for token in TOKEN.finditer(grammar):
        text = token.group()
        if token["item"]:
            item_start = len(pieces)
            item_rules = 1
        elif text == "(":
            open_groups.append((len(pieces), native_rules))
            native_rules += 1
            if len(open_groups) > MAX_NESTING:
                raise GrammarError(f"it nests over {MAX_NESTING} deep; use a bound such as {{0,9}}")
        elif text == ")":
            item_start, rules_before = open_groups.pop() if open_groups else (None, native_rules)
            item_rules = native_rules - rules_before
        elif text == "{" and _COMMENTS_IN_BOUND.match(grammar, token.start()):
            raise GrammarError("a bound holds a comment; move the comment out")
        elif is_repetition(token) and item_start is not None:
            low, high = repetition_of(token)
            native_rules += 1 if high is None else high - low
            item_rules *= max(high or low, 1)
            if item_rules >= NATIVE_LIMIT:
                name = f"{stem}{len(new_rules)}"
                rules = _repetition_rules(name, "".join(pieces[item_start:]), low, high)
                new_rules += rules
                added_length += sum(map(len, rules))
                if added_length > _MAX_ADDED_LENGTH:
                    raise GrammarError("it has too many large bounds; share them as rules")
                del pieces[item_start:]
                text = f" {name} "
                item_rules = 1
        pieces.append(text)
    return "\n".join(["".join(pieces), *new_rules, ""]) if new_rules else grammar


def is_repetition(token: re.Match[str]) -> bool:
    """Return whether a token is a bound, or a `*`, `+` or `?`."""
    return bool(token["bound"]) or token.group() in SHORTHANDS


def repetition_of(token: re.Match[str]) -> tuple[int, int | None]:
    """Return how often a repetition repeats its item, at least and at most. None is no limit."""
    if not token["bound"]:
        return SHORTHANDS[token.group()]
    low = _number(token["low"])
    if not token["comma"]:
        return low, low
    high = _number(token["high"]) if token["high"] else None
    if high is not None and high < low:
        raise GrammarError(f"the bound {{{low},{high}}} is empty; put the smaller number first")
    return low, high


def _number(digits: str) -> int:
    if len(digits) > 20 or int(digits) > MAX_BOUND:
        raise GrammarError(f"it has a repetition bound over {MAX_BOUND}; lower it or leave it out")
    return int(digits)


def _repetition_rules(name: str, item: str, low: int, high: int | None) -> list[str]:
    """Return rules in which `name` repeats an item from `low` to `high` times.

    They count in blocks, so that at any point only two readings are open.
    """
    one = f"{name}-one"
    block = f"{name}-block"
    rules = [f"{one} ::= ({item}\n)", f"{block} ::= {one}{{{BLOCK}}}"]
    parts = [block] * (low // BLOCK) + [one] * (low % BLOCK)
    if high is None:
        parts.append(f"{one}*")
    elif high > low:
        blocks, left = divmod(high - low, BLOCK)
        rules.append(f"{name}-part ::= {one}{{0,{BLOCK - 1}}}")
        rules.append(f"{name}-upto0 ::= " + (f"{one}{{0,{left}}}" if left else '""'))
        rules += (
            f"{name}-upto{count} ::= {block} {name}-upto{count - 1} | {name}-part"
            for count in range(1, blocks + 1)
        )
        parts.append(f"{name}-upto{blocks}")
    return [*rules, f"{name} ::= {' '.join(parts)}"]
