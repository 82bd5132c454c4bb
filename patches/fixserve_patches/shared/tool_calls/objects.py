"""Reads a JSON object or list from a reply, also in Gemma's spelling."""

import json
import re
from typing import Any

from fixserve_patches.shared.tool_calls.arguments import check_encodable
from fixserve_patches.shared.tool_calls.cursor import Cursor, NoCallError

QUOTE = '<|"|>'
_STRING = r'"[^"\\]*(?:\\.[^"\\]*)*"'
# Outside strings, any other character shows at once that this is no JSON.
_PIECE = re.compile(rf'[\s\w.+,:-]*(?:([\[{{])|([\]}}])|{_STRING}|("|\Z))', re.S)
_GEMMA_PIECE = re.compile(rf'([\[{{])|([\]}}])|({_STRING}|[\s,:]+)|([^\[\]{{}},:<"]+)|("|\Z)', re.S)
_GEMMA_END = re.compile(re.escape(QUOTE))
_CONTROL = re.compile(r"[\x00-\x1f]")


def parsed(text: str) -> Any:
    """A raw newline in a string is taken for what it is."""
    try:
        value = json.loads(text, strict=False)
        check_encodable(value)
    except (ValueError, RecursionError):
        raise NoCallError from None
    return value


def read_json(cursor: Cursor) -> tuple[Any, bool]:
    """Also whether a string had a raw newline or the like."""
    start, depth, is_raw = cursor.place, 0, False
    while piece := _PIECE.match(cursor.text, cursor.place, cursor.end):
        if piece[3] is not None:
            raise cursor.run_out()
        cursor.place, depth = piece.end(), depth + bool(piece[1]) - bool(piece[2])
        is_raw = is_raw or bool(_CONTROL.search(piece[0].partition('"')[2]))
        if depth <= 0:
            return parsed(cursor.text[start : cursor.place]), is_raw
    raise NoCallError


def read_gemma(cursor: Cursor) -> Any:
    """Keys are bare, and strings are raw between two marks."""
    pieces, depth = list[str](), 0
    while depth > 0 or not pieces:
        if cursor.takes(QUOTE):
            pieces.append(json.dumps(cursor.until(_GEMMA_END)))
            continue
        if not (piece := _GEMMA_PIECE.match(cursor.text, cursor.place, cursor.end)):
            raise NoCallError
        if piece[5] is not None:
            raise cursor.run_out()
        cursor.place, depth = piece.end(), depth + bool(piece[1]) - bool(piece[2])
        is_key = piece[4] and cursor.sees(":")
        pieces.append(json.dumps(piece[0].strip()) if is_key else piece[0])
    return parsed("".join(pieces))
