"""Reads llama-server's command line and its LLAMA_ARG_* variables, as it does itself."""

import re
from collections.abc import Mapping, Sequence

_YES = ("1", "on", "true", "enabled")


def _spelled(argument: str) -> str:
    return argument.replace("_", "-") if argument.startswith("--") else argument


class Flags:
    """Names are separated by spaces. One in capitals is a variable, without its prefix.

    The last flag counts, and a variable only where no flag is given.
    """

    def __init__(self, arguments: Sequence[str], variables: Mapping[str, str]) -> None:
        self._arguments = list(arguments)
        self._names = [_spelled(argument) for argument in arguments]
        self._variables = variables

    def value(self, names: str) -> str | None:
        wanted = names.split()
        for index in reversed(range(len(self._names) - 1)):
            if self._names[index] in wanted and self._names[index].startswith("-"):
                return self._arguments[index + 1]
        found = (self._variables.get(f"LLAMA_ARG_{name}") for name in wanted if name.isupper())
        return next((value for value in found if value is not None), None)

    def number(self, names: str, default: int) -> int:
        found = re.match(r"\s*([+-]?[0-9]{1,10})", self.value(names) or "")
        return int(found[1]) if found else default

    def switch(self, on: str, off: str = "") -> bool | None:
        """None if neither was given."""
        for name in reversed(self._names):
            if name.startswith("-") and name in (*on.split(), *off.split()):
                return name in on.split()
        for variable in (name for name in on.split() if name.isupper()):
            if f"LLAMA_ARG_NO_{variable}" in self._variables:
                return False
            if (value := self._variables.get(f"LLAMA_ARG_{variable}")) is not None:
                return value in _YES
        return None

    def matches(self, pattern: str) -> bool:
        return any(re.fullmatch(pattern, name) for name in self._names)

    def without(self, *names: str) -> list[str]:
        """The arguments, less these flags and their values."""
        kept, index = [], 0
        while index < len(self._names):
            if self._names[index] in names and index + 1 < len(self._names):
                index += 1
            else:
                kept.append(self._arguments[index])
            index += 1
        return kept
