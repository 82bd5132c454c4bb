"""Reads llama-server's command line, LLAMA_ARG_* variables and config.ini, as it does itself."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

_YES = ("1", "on", "true", "enabled")
# A preset stands for these flags, at its place on the command line. The server tells none of them.
_PRESETS = {
    "--embd-.*-default": "--port 8011 -np 32 -c 65536 -ub 2048",
    "--fim-.*-(default|spec)": "--port 8012 -c 0 -ub 1024",
    "--gpt-oss-.*-default": "--port 8013 -np 2 -c 262144 -ub 2048",
    "--vision-.*-default": "--port 8014 -c 0",
    "--spec-default": "--spec-type ngram-mod --spec-ngram-mod-n-max 64",
}
_SECTION = re.compile(r"\[[ \t]*([^\]]+)\]")
_SETTING = re.compile(r"([A-Za-z_][\w.-]*)[ \t]*=([^;#]*)")

Config = Sequence[tuple[str, str]]


def _spelled(argument: str) -> str:
    """Return a flag as the server reads it, which takes an underscore for a dash."""
    return argument.replace("_", "-") if argument.startswith("--") else argument


def _with_presets(arguments: Iterable[str]) -> list[str]:
    """Return the arguments with each preset followed by the flags that it stands for."""
    spelled_out = []
    for argument in arguments:
        implied = (_PRESETS[name] for name in _PRESETS if re.fullmatch(name, _spelled(argument)))
        spelled_out += [argument, *next(implied, "").split()]
    return spelled_out


def read_sections(path: str) -> dict[str, list[tuple[str, str]]]:
    """Return the settings of an INI file, by their section. "*" is for every model."""
    sections: dict[str, list[tuple[str, str]]] = {"*": [], "default": []}
    current = sections["default"]
    # configparser reads none of: keys before a section, `key=a;comment`, a repeated section.
    for line in Path(path).read_text(encoding="utf-8", errors="replace").splitlines():
        if heading := _SECTION.match(line):
            current = []
            sections[heading[1]] = current
        elif setting := _SETTING.match(line):
            current.append((setting[1], setting[2].strip()))
    return sections


def read_config(paths: Iterable[str]) -> Config:
    """Return the settings that apply to every model. A later one beats an earlier one."""
    config: list[tuple[str, str]] = []
    for path in paths:
        sections = read_sections(path)
        for key, value in (*sections["*"], *sections["default"]):
            implied = [word.lstrip("-") for word in _with_presets([f"--{key}"])[1:]]
            config += [(key, value), *zip(implied[::2], implied[1::2], strict=True)]
    return config


class Flags:
    """The server's flags. Names are separated by spaces, and one in capitals is a variable.

    The last flag counts, then a variable, then `config`.
    """

    def __init__(
        self, arguments: Sequence[str], variables: Mapping[str, str], config: Config = ()
    ) -> None:
        self._given = list(arguments)
        self._arguments = _with_presets(arguments)
        self._names = [_spelled(argument) for argument in self._arguments]
        self._variables = variables
        self._config = config

    def with_preset(self, preset: Config) -> "Flags":
        """Return the flags of a router's model, whose preset beats the variables."""
        return Flags(self._given, {}, [*self._config, *self._variables.items(), *preset])

    def values(self, names: str) -> list[str]:
        """Return all values that were given under these names. The last is the one that counts."""
        wanted = names.split()
        variables = (_variable(name) for name in reversed(wanted) if name.isupper())
        pairs = zip(self._names, self._arguments[1:], strict=False)
        return [
            *(value for key, value in self._config if key in _keys(wanted)),
            *(self._variables[name] for name in variables if name in self._variables),
            *(value for name, value in pairs if name in wanted and name.startswith("-")),
        ]

    def value(self, names: str) -> str | None:
        """Return the value that counts, or None if none was given."""
        return next(reversed(self.values(names)), None)

    def number(self, names: str, default: int) -> int:
        """Return the integer with which the value begins, or else `default`."""
        found = re.match(r"\s*([+-]?[0-9]{1,10})", self.value(names) or "")
        return int(found[1]) if found else default

    def switch(self, on: str, off: str = "") -> bool | None:
        """Return whether a switch was turned `on` or `off`, or None if neither was given."""
        for name in reversed(self._names):
            if name.startswith("-") and name in (*on.split(), *off.split()):
                return name in on.split()
        for variable in (name for name in on.split() if name.isupper()):
            if f"LLAMA_ARG_NO_{variable}" in self._variables:
                return False
            value = self._variables.get(f"LLAMA_ARG_{variable}")
            if value is not None:
                return value in _YES
        for key, value in reversed(self._config):
            if key in _keys((*on.split(), *off.split())):
                return (value in _YES) == (key in _keys(on.split()))
        return None

    def matches(self, pattern: str) -> bool:
        """Return whether such a flag is given, or a variable or a key that is named after one."""
        variables = (name for name in self._variables if name.startswith("LLAMA_ARG_"))
        others = (*variables, *(key for key, _ in self._config))
        as_flags = (_spelled("--" + name.removeprefix("LLAMA_ARG_").lower()) for name in others)
        short = (f"-{key}" for key, _ in self._config)
        return any(re.fullmatch(pattern, name) for name in (*self._names, *as_flags, *short))

    def everything(self) -> list[tuple[str, ...]]:
        """Return each of the server's flags, variables and keys, followed by its values."""
        groups: list[tuple[str, ...]] = [("",)]
        for name, word in zip(self._names, self._arguments, strict=True):
            if re.match("--?[a-z]", name):
                groups.append((name,))
            else:
                groups[-1] = (*groups[-1], word)
        variables = (pair for pair in self._variables.items() if re.match("LLAMA_|GGML_", pair[0]))
        return [*groups, *sorted(variables), *self._config]

    def forbids_prompt_cache(self) -> bool:
        """Return whether the server is told to reuse no prompt."""
        return self.switch("--cache-prompt CACHE_PROMPT", "--no-cache-prompt") is False

    def kinds_of_draft(self) -> list[str]:
        """Return the kinds of speculative decoding that were asked for."""
        return [kind for row in self.values("--spec-type SPEC_TYPE") for kind in row.split(",")]

    def without(self, *names: str) -> list[str]:
        """Return the arguments without these flags and their values."""
        kept = []
        index = 0
        while index < len(self._given):
            if _spelled(self._given[index]) in names and index + 1 < len(self._given):
                index += 1
            else:
                kept.append(self._given[index])
            index += 1
        return kept


def _variable(name: str) -> str:
    return name if name.startswith("LLAMA_") else f"LLAMA_ARG_{name}"


def _keys(names: Iterable[str]) -> list[str]:
    """Return the keys that stand for these names in an INI file."""
    return [_variable(name) if name.isupper() else name.lstrip("-") for name in names]
