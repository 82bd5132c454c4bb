"""Typed readers for the fields of a request body."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

from fixserve import RequestError

MAX_INT = 2**31 - 1


class Fields:
    """A copy of a body. Each reader normalises one field in it, and treats null as absent."""

    def __init__(self, body: Mapping[str, Any]) -> None:
        self.body = dict(body)

    def get(self, name: str) -> Any:
        value = self.body.get(name)
        if value is None:
            self.drop(name)
        return value

    def drop(self, *names: str) -> None:
        for name in names:
            self.body.pop(name, None)

    def refuse(self, name: str, expected: str) -> NoReturn:
        refuse(name, expected, self.body.get(name))

    def number(self, name: str, low: float, high: float) -> float | None:
        value = self.get(name)
        if value is None:
            return None
        if not is_number(value) or not low <= value <= high:
            self.refuse(name, f"a number from {low:g} to {high:g}")
        self.body[name] = float(value)
        return float(value)

    def integer(self, name: str, low: int, high: int = MAX_INT, *, minus_one: str = "") -> Any:
        """Read an integer. `minus_one` says what -1 means, where it is allowed."""
        value = self.get(name)
        if value is None:
            return None
        allowed = is_number(value) and (low <= value <= high or (minus_one and value == -1))
        if not allowed or value != int(value):
            special = f", or -1 for {minus_one}" if minus_one else ""
            self.refuse(name, f"an integer from {low} to {high}{special}")
        self.body[name] = int(value)
        return int(value)

    def typed(self, name: str, kind: type, expected: str) -> Any:
        value = self.get(name)
        if value is not None and not isinstance(value, kind):
            self.refuse(name, expected)
        return value

    def boolean(self, name: str) -> Any:
        return self.typed(name, bool, "true or false")


def is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def refuse(name: str, expected: str, value: object) -> NoReturn:
    raise RequestError(name, f"{name} must be {expected}, not {_describe(value)}.")


def _describe(value: object) -> str:
    """Name a value without quoting text, which may be part of a prompt."""
    for kind, noun in ((str, "string"), (list, "list"), (dict, "object")):
        if isinstance(value, kind):
            return f"this {noun}" if value else f"an empty {noun}"
    return json.dumps(value)[:40]
