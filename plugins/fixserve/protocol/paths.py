"""Reads and changes parsed JSON, whose shape a client or a server has chosen."""

import copy
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any

Body = Mapping[str, Any]
Path = tuple[str | int, ...]


def at(node: Any, path: Path) -> Any:
    try:
        return reduce(getitem, path, node)
    except (LookupError, TypeError):
        return None


def replaced(node: Any, path: Path, value: object) -> Any:
    """A copy with this value, which shares all else with `node`."""
    if not path:
        return value
    changed = copy.copy(node)
    changed[path[0]] = replaced(node[path[0]], path[1:], value)
    return changed


def objects_in(value: object) -> list[dict[str, Any]]:
    """The items of a list, with an empty object for each that is none."""
    items = value if isinstance(value, list) else ()
    return [item if isinstance(item, dict) else {} for item in items]


def text_of(content: Any) -> str:
    """Of a string, or of a list of blocks."""
    if isinstance(content, list):
        return "".join(block.get("text", "") for block in content)
    return content or ""
