"""Settings, each taken from a flag, else a FIXSERVE_* variable, else fixserve.toml."""

import codecs
import difflib
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from fixserve.errors import FixserveError, printable, suggestion

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FILE_NAME = "fixserve.toml"
DEFAULT_MODEL = "default_model"
_PREFIX = "FIXSERVE_"
_OTHER_VARIABLES = ("FIXSERVE_CONFIG", "FIXSERVE_CACHE_DIR")
_SECRETS = ("api_key",)
_TRUE_WORDS = ("1", "true", "yes", "on")
_FALSE_WORDS = ("0", "false", "no", "off")
_SIZE = re.compile(r"(?P<number>[0-9]{1,15}(?:\.[0-9]+)?) *(?:(?P<unit>[kmgt])(?P<binary>i)?)?b?")
_POWERS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True)
class SettingsFile:
    """A file that was read, and the settings in it."""

    path: Path
    values: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings in force, and the files that they came from.

    `user_file` is the one that the user named, or else their own. `folder_file` was found in the
    current folder and laid over it.
    """

    only: tuple[str, ...] = ()
    disable: tuple[str, ...] = ()
    strict: bool = False
    debug: bool = False
    penalty_window: int | None = None
    checkpoint_bytes: int | None = None
    in_process: bool = False
    stall_seconds: int = 300
    alias: tuple[str, ...] = ()
    disk_cache_bytes: int | None = None
    memory_bytes: int | None = None
    idle_seconds: int = 0
    api_key: str | None = field(default=None, repr=False)
    user_file: SettingsFile | None = field(default=None, compare=False, repr=False)
    folder_file: SettingsFile | None = field(default=None, compare=False, repr=False)

    def files_notice(self) -> list[str]:
        """Return the lines in which start-up names the files that it read."""
        files = filter(None, (self.user_file, self.folder_file))
        return [f"fixserve: read settings from {printable(str(file.path))}" for file in files]

    def names_own_model(self, name: object) -> bool:
        """Return whether a request's `model` means the one that the server was started with."""
        patterns = (DEFAULT_MODEL, *self.alias)
        return isinstance(name, str) and any(fnmatchcase(name, each) for each in patterns)

    def as_variables(self) -> dict[str, str]:
        """Return variables from which a child process reads these settings, in any folder.

        The key is left empty, since only the gateway may know it.
        """
        variables = {"FIXSERVE_CONFIG": os.devnull}
        for key in _PARSERS:
            value = None if key in _SECRETS else getattr(self, key)
            text = ",".join(value) if isinstance(value, tuple) else str(value)
            variables[_variable_for(key)] = "" if value is None else text
        return variables


def load_settings(
    flags: Mapping[str, Any] | None = None,
    config: str | os.PathLike[str] | None = None,
    environ: Mapping[str, str] = os.environ,
    *,
    with_folder_file: bool = True,
) -> Settings:
    """Combine the flags, the variables and the files. Raise FixserveError for a wrong value."""
    user_file = None
    folder_file = None
    if named := config or environ.get("FIXSERVE_CONFIG"):
        if named != os.devnull:  # which is how a child is told to read none
            user_file = _load_file(Path(os.path.expanduser(named)))
    else:
        user_file = _load_if_present(config_directory(environ) / FILE_NAME)
        if with_folder_file and not _is_in_current_folder(user_file):
            folder_file = _load_if_present(Path(FILE_NAME))
    values: dict[str, Any] = {}
    for file in (user_file, folder_file):
        if file is not None:
            values.update(file.values)
    variables = _parse(_read_variables(environ), _variable_for)
    values.update(variables)
    given = {key: value for key, value in (flags or {}).items() if value not in (None, ())}
    values.update(_parse(given, _flag_for))
    if "*" in variables.get("disable", ()):
        # The off switch has to work on a launchd job whose flags cannot be edited at once.
        values["disable"] = ("*",)
    return Settings(**values, user_file=user_file, folder_file=folder_file)


def _variable_for(key: str) -> str:
    return _PREFIX + key.upper()


def _flag_for(key: str) -> str:
    return "--" + key.replace("_", "-")


def _listed(value: object, expected: str) -> list[str]:
    """Return the comma-separated items of a string, or of a list of strings."""
    items: Sequence[Any] = value if isinstance(value, (list, tuple)) else [value]
    if not all(isinstance(item, str) for item in items):
        raise ValueError(expected)
    return [part.strip() for item in items for part in item.split(",") if part.strip()]


def _patterns(value: object) -> tuple[str, ...]:
    items = _listed(value, 'a list of fix ids or globs, such as ["mlx-lm.token-*"]')
    return tuple(pattern for item in items for pattern in item.split())


def _aliases(value: object) -> tuple[str, ...]:
    return tuple(_listed(value, 'a list of model names or globs, such as ["claude-*"]'))


def _switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUE_WORDS + _FALSE_WORDS:
        raise ValueError("true or false")
    return word in _TRUE_WORDS


def _window(value: object) -> int:
    text = str(value).strip()
    if text != "-1" and not (text.isascii() and text.isdigit() and 0 < int(text) < 2**31):
        raise ValueError("a number of tokens from 1 up, or -1 for the whole context")
    return int(text)


def _seconds(value: object) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", str(value).strip()):
        raise ValueError("a whole number of seconds from 1 up")
    return int(str(value))


def _seconds_or_never(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", str(value).strip()):
        raise ValueError("a whole number of seconds, or 0 for never")
    return int(str(value))


def _key(value: object) -> str:
    if not (isinstance(value, str) and re.fullmatch(r"[!-~]+", value.strip())):
        raise ValueError("a text of letters, digits and signs in ASCII, with no space")
    return value.strip()


def _size(value: object) -> int:
    found = _SIZE.fullmatch(str(value).strip().lower())
    if not found:
        raise ValueError('a size such as "2GB", "512MiB" or a number of bytes')
    base = 1024 if found["binary"] else 1000
    return int(float(found["number"]) * base ** _POWERS[found["unit"]])


def _positive_size(value: object) -> int:
    size = _size(value)
    if size == 0:
        raise ValueError('a size above 0, such as "24GB"')
    return size


# Each raises a ValueError whose message says what was expected.
_PARSERS: dict[str, Callable[[object], object]] = {
    "only": _patterns,
    "disable": _patterns,
    "strict": _switch,
    "debug": _switch,
    "penalty_window": _window,
    "checkpoint_bytes": _size,
    "in_process": _switch,
    "stall_seconds": _seconds,
    "alias": _aliases,
    "disk_cache_bytes": _size,
    "memory_bytes": _positive_size,
    "idle_seconds": _seconds_or_never,
    "api_key": _key,
}


def _parse(values: Mapping[str, object], label: Callable[[str], str]) -> dict[str, Any]:
    """Parse each value. For an error's message, `label` names the place that a key came from."""
    parsed = {}
    for key, value in values.items():
        if key not in _PARSERS:
            hint = suggestion(key, _PARSERS) or f" The settings are {', '.join(_PARSERS)}."
            raise FixserveError(f"Unknown setting {label(key)}.{hint}")
        try:
            parsed[key] = _PARSERS[key](value)
        except ValueError as error:
            given = "" if key in _SECRETS else f", not {value!r}"
            raise FixserveError(f"{label(key)} must be {error}{given}.") from None
    return parsed


def _read_variables(environ: Mapping[str, str]) -> dict[str, str]:
    keys = {_variable_for(key): key for key in _PARSERS}
    known = [name.removeprefix(_PREFIX) for name in (*keys, *_OTHER_VARIABLES)]
    for name in environ:
        suffix = name.removeprefix(_PREFIX)
        if not name.startswith(_PREFIX) or suffix in known:
            continue
        # Only a near miss is an error: Kubernetes, for one, sets variables such as FIXSERVE_PORT.
        if near := difflib.get_close_matches(suffix, known):
            raise FixserveError(f"Unknown variable {name}. Did you mean {_PREFIX}{near[0]}?")
    return {key: environ[name] for name, key in keys.items() if environ.get(name, "").strip()}


def config_directory(environ: Mapping[str, str] = os.environ) -> Path:
    return Path(environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "fixserve")


def cache_directory() -> Path:
    """Return fixserve's cache folder. Code inside a server has no library to find it with."""
    if chosen := os.environ.get("FIXSERVE_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(default), "fixserve")


def _is_in_current_folder(file: SettingsFile | None) -> bool:
    return file is not None and os.path.isfile(FILE_NAME) and file.path.samefile(FILE_NAME)


def _load_if_present(path: Path) -> SettingsFile | None:
    return _load_file(path) if os.path.isfile(path) else None


def _load_file(path: Path) -> SettingsFile:
    values = _parse(_read_file(path), lambda key: f"{key} in {path}")
    return SettingsFile(path.absolute(), values)


def _read_file(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise FixserveError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError as error:
        raise FixserveError(f"{path} is not UTF-8 (byte {error.start}). Save it so.") from None
    except tomllib.TOMLDecodeError as error:
        raise FixserveError(f"{path} is not valid TOML: {error}. Correct that line.") from None
