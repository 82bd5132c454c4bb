"""Rewrites a schema's regular expression into one that llama.cpp can make a grammar of."""

import re
from dataclasses import dataclass, field
from itertools import takewhile

from fixserve_patches.shared.grammar.bounds import BLOCK, MAX_BOUND, NATIVE_LIMIT, SHORTHANDS
from fixserve_patches.shared.grammar.rules import has_dead_end

MAX_NESTING = 32
MAX_CHOICES = 2000
MAX_OPTIONAL_IN_A_ROW = 24
# The converter wraps a bound in a few rules of its own, which count towards the parser's limit.
_LARGE = NATIVE_LIMIT - 5
# A class that is left open runs to the end, or else each `[` would rescan the whole rest.
_PATTERN_TOKEN = re.compile(
    r"""\{(?P<low>[0-9]{0,9})(?P<comma>,)?(?P<high>[0-9]{0,9})\}
      | \[[^\]\\]*(?:\\.[^\]\\]*)*\]? | \\u[0-9a-fA-F]{4} | \\x[0-9a-fA-F]{2} | \\. | .""",
    re.VERBOSE | re.DOTALL,
)
_MAX_PATTERN_LENGTH = 100_000
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_CLASSES = {"d": "0-9", "w": "A-Za-z0-9_", "s": " "}
_KNOWN_TO_GRAMMARS = 'xutrn\\"[]'
_KNOWN_TO_THE_CONVERTER = "^$.()|{}*+?"


def plain_escapes(pattern: str) -> str | None:
    r"""Spell out escapes such as `\d`, or return None if one cannot be spelled out.

    With such an escape, the converter drops the pattern or breaks the grammar.
    """

    def in_class(escape: re.Match[str]) -> str:
        if escape[1] in _KNOWN_TO_GRAMMARS:
            return escape[0]
        if escape[1].isalnum() or not escape[1].isascii():
            return _CLASSES[escape[1]]
        return f"\\x{ord(escape[1]):02X}"

    def spelled(token: re.Match[str]) -> str:
        text = token.group()
        if text.startswith("["):
            return _ESCAPE.sub(in_class, text)
        if not text.startswith("\\") or text[1:2] in _KNOWN_TO_GRAMMARS + _KNOWN_TO_THE_CONVERTER:
            return text
        return f"[{_ESCAPE.sub(in_class, text)}]"

    try:
        return _PATTERN_TOKEN.sub(spelled, pattern)
    except KeyError:
        return None


def spelled_out_size(pattern: str) -> int:
    """Return about how many symbols the grammar of a pattern has."""
    tokens = _PATTERN_TOKEN.finditer(pattern)
    return sum(max(int(token["low"] or 1), int(token["high"] or 1)) for token in tokens)


@dataclass
class _Item:
    """A character or a group. `repeats` is the largest product of bounds inside each other.

    `optional` counts the items in a row that it stands for if it may be empty, and is else 0.
    """

    optional: int = 0
    repeats: int = 1


@dataclass
class _Group:
    alternatives: list[list[_Item]] = field(default_factory=lambda: [[]])

    def as_item(self) -> _Item:
        empty = [each for each in self.alternatives if all(item.optional for item in each)]
        optional = (max(sum(item.optional for item in each), 1) for each in empty)
        repeats = (item.repeats for each in self.alternatives for item in each)
        return _Item(max(optional, default=0), max(repeats, default=1))


def _optional_at_end(items: list[_Item]) -> int:
    """Count the items in a row at the end of a sequence that may all be empty."""
    counts = (item.optional for item in reversed(items))
    return sum(takewhile(bool, counts))


def is_safe(pattern: str) -> bool:
    """Return whether llama.cpp can follow the grammar of a pattern in bounded time and memory."""
    groups = [_Group()]
    choices = 0
    for token in _PATTERN_TOKEN.finditer(pattern.replace("(?:", "(")):
        text = token.group()
        items = groups[-1].alternatives[-1]
        if text == "(":
            groups.append(_Group())
        elif text == "|":
            groups[-1].alternatives.append([])
            choices += 1
        elif text == ")" and len(groups) > 1:
            closed = groups.pop().as_item()
            groups[-1].alternatives[-1].append(closed)
        elif items and (token["low"] is not None or text in SHORTHANDS):
            low, high = SHORTHANDS.get(text) or _bound_of(token)
            if not _repeat(items[-1], low, high):
                return False
            choices += 1
        elif has_dead_end(text if text.startswith("[") else f'"{text}"'):
            return False
        elif text not in "^$":
            items.append(_Item())
        if len(groups) > MAX_NESTING + 1 or choices > MAX_CHOICES:
            return False
        if _optional_at_end(groups[-1].alternatives[-1]) > MAX_OPTIONAL_IN_A_ROW:
            return False
    return True


def _repeat(item: _Item, low: int, high: int | None) -> bool:
    """Change an item into its repetition. Return false if that has too many readings."""
    times = max(low if high is None else high, 1)
    if item.optional and (high is None or high > 1):
        return False
    if min(item.repeats, times) > 1 and is_large(item.repeats * times):
        return False
    item.repeats *= times
    if low == 0:
        item.optional = max(item.optional, 1)
    return True


def _bound_of(token: re.Match[str]) -> tuple[int, int | None]:
    low = int(token["low"] or 0)
    if token["high"]:
        return low, int(token["high"])
    return (low, None) if token["comma"] else (low, low)


def is_large(bound: object) -> bool:
    """Return whether llama.cpp's parser would refuse or drop a bound."""
    return isinstance(bound, (int, float)) and bound >= _LARGE


def can_count(low: int, high: int | None) -> bool:
    """Return whether `repeated` can spell out these bounds."""
    return 0 <= low <= (MAX_BOUND if high is None else high) <= MAX_BOUND


def expand_pattern(pattern: str) -> str | None:
    """Rewrite a pattern's large bounds as small ones, or return None if one is beyond that."""
    pieces: list[str] = []
    open_groups: list[int] = []
    item_start = 0
    native_rules = 0
    added_length = 0
    for token in _PATTERN_TOKEN.finditer(pattern):
        text = token.group()
        if token["low"] is None:
            item_start = open_groups.pop() if text == ")" and open_groups else len(pieces)
            if text == "(":
                open_groups.append(len(pieces))
            pieces.append(text)
            continue
        low, high = _bound_of(token)
        largest = max(low, high or 0)
        if not is_large(largest):
            native_rules += largest
            pieces.append(text)
            continue
        if not can_count(low, high) or max(added_length, len(pattern)) > _MAX_PATTERN_LENGTH:
            return None
        item = "".join(pieces[item_start:])
        rewritten = repeated(f"({item})", low, high)
        pieces[item_start:] = [rewritten]
        native_rules += 3 * BLOCK
        added_length += len(rewritten)
    # The rules for all bounds in a group add up, once that group is repeated or optional.
    if is_large(native_rules) and re.search(r"\)[?*+]", pattern):
        return None
    return "".join(pieces)


def repeated(item: str, low: int, high: int | None) -> str:
    """Return a pattern that repeats an item from `low` to `high` times, with small bounds only.

    The converter gives each repeated group a rule of its own, so blocks of the item can be counted.
    """

    def times(what: str, least: int, most: int) -> str:
        return f"{what}{{{least},{most}}}" if most else ""

    block = f"({item}{{{BLOCK}}})"
    blocks, left = divmod(low, BLOCK)
    required = times(block, blocks, blocks) + times(item, left, left)
    if high is None:
        return f"({required}{item}*)"
    blocks, left = divmod(high - low, BLOCK)
    if not blocks:
        return f"({required}{times(item, 0, left)})"
    fewer = times(block, 0, blocks - 1) + times(item, 0, BLOCK - 1)
    return f"({required}({fewer}|{times(block, blocks, blocks)}{times(item, 0, left)}))"
