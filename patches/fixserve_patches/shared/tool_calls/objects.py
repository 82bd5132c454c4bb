"""Reads a JSON object or list from a reply, also in Gemma's spelling."""

import json
import re
from typing import Any

from fixserve_patches.shared.tool_calls.arguments import check_encodable
from fixserve_patches.shared.tool_calls.cursor import Cursor, NoCallError

QUOTE = '<|"|>'
_STRING = r'"[^"\\]*(?:\\.[^"\\]*)*"'
# Outside strings, any other character shows at once that this is no JSON.
_PIECE = re.compile(
    rf'[\s\w.+,:-]*(?:(?P<opens>[\[{{])|(?P<closes>[\]}}])|{_STRING}|(?P<unfinished>"|\Z))', re.S
)
_GEMMA_PIECE = re.compile(
    rf'(?P<opens>[\[{{])|(?P<closes>[\]}}])|{_STRING}|[\s,:]+|(?P<word>[^\[\]{{}},:<"]+)'
    r'|(?P<unfinished>"|\Z)',
    re.S,
)
_GEMMA_END = re.compile(re.escape(QUOTE))
_CONTROL = re.compile(r"[\x00-\x1f]")


def parsed(text: str) -> Any:
    """Parse JSON, which may have raw newlines in its strings, or raise NoCallError."""
    try:
        value = json.loads(text, strict=False)
        check_encodable(value)
    except (ValueError, RecursionError):
        raise NoCallError from None
    return value


def read_json(cursor: Cursor) -> tuple[Any, bool]:
    """Read an object or a list. Also return whether a string had a raw control character."""
    start = cursor.place
    depth = 0
    is_raw = False
    while piece := _PIECE.match(cursor.text, cursor.place, cursor.end):
        if piece["unfinished"] is not None:
            raise cursor.run_out()
        cursor.place = piece.end()
        depth += _change_of_depth(piece)
        string = piece[0].partition('"')[2]
        if _CONTROL.search(string):
            is_raw = True
        if depth <= 0:
            return parsed(cursor.text[start : cursor.place]), is_raw
    raise NoCallError


def read_gemma(cursor: Cursor) -> Any:
    """Read an object as Gemma writes it, with bare keys and with raw strings between two marks."""
    pieces: list[str] = []
    depth = 0
    while depth > 0 or not pieces:
        if cursor.takes(QUOTE):
            pieces.append(json.dumps(cursor.until(_GEMMA_END)))
            continue
        piece = _GEMMA_PIECE.match(cursor.text, cursor.place, cursor.end)
        if piece is None:
            raise NoCallError
        if piece["unfinished"] is not None:
            raise cursor.run_out()
        cursor.place = piece.end()
        depth += _change_of_depth(piece)
        is_key = piece["word"] and cursor.sees(":")
        pieces.append(json.dumps(piece[0].strip()) if is_key else piece[0])
    return parsed("".join(pieces))


def _change_of_depth(piece: re.Match[str]) -> int:
    if piece["opens"]:
        return 1
    return -1 if piece["closes"] else 0
