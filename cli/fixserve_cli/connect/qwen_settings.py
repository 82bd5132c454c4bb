"""Gives Qwen Code settings for one run, through its two files for a whole system."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fixserve import FixserveError

_MAC_FOLDER = "/Library/Application Support/QwenCode"
_OTHER_FOLDER = "/etc/qwen-code"


def qwen_settings(
    folder: Path, overrides: Mapping[str, Any], defaults: Mapping[str, Any]
) -> tuple[dict[str, str], dict[Path, str]]:
    """Return the variables and the files for these settings. An administrator's own are kept."""
    usual = Path(_MAC_FOLDER if sys.platform == "darwin" else _OTHER_FOLDER)
    variables = {}
    files = {}
    for variable, name, own, wins in (
        ("QWEN_CODE_SYSTEM_SETTINGS_PATH", "settings.json", overrides, True),
        ("QWEN_CODE_SYSTEM_DEFAULTS_PATH", "system-defaults.json", defaults, False),
    ):
        theirs = _read(Path(os.environ.get(variable) or usual / name))
        path = folder / f"qwen-{name}"
        variables[variable] = str(path)
        files[path] = json.dumps(_merged(theirs, own) if wins else _merged(own, theirs), indent=2)
    return variables, files


def _read(path: Path) -> Mapping[str, Any]:
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        message = f"Cannot read {path}, whose rules must still hold: {error}. Make it plain JSON."
        raise FixserveError(message) from None


def _merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(below)
    for key, value in above.items():
        are_objects = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = _merged(merged[key], value) if are_objects else value
    return merged
