"""Reads and changes parsed JSON, whose shape a client or a server has chosen."""

import copy
import json
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any

Body = Mapping[str, Any]
Path = tuple[str | int, ...]


def at(node: Any, path: Path) -> Any:
    """Return the value at a path, or None if there is none."""
    try:
        return reduce(getitem, path, node)
    except (LookupError, TypeError):
        return None


def replaced(node: Any, path: Path, value: object) -> Any:
    """Return a copy with this value at the path, which shares all else with `node`."""
    if not path:
        return value
    changed = copy.copy(node)
    changed[path[0]] = replaced(node[path[0]], path[1:], value)
    return changed


def without(node: Body, *names: str) -> dict[str, Any]:
    """Return a copy of an object that lacks these fields."""
    return {name: value for name, value in node.items() if name not in names}


def objects_in(value: object) -> list[dict[str, Any]]:
    """Return the items of a list, with an empty object for each that is none."""
    items = value if isinstance(value, list) else ()
    return [item if isinstance(item, dict) else {} for item in items]


def text_of(content: Any) -> str:
    """Return the text of a string, or of a list of blocks."""
    if isinstance(content, list):
        return "".join(block.get("text", "") for block in content)
    return content or ""


def as_text(value: object) -> str:
    """Return a string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
