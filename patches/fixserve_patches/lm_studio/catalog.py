"""The app and its fixes."""

import os
from contextlib import suppress
from pathlib import Path

from fixserve import Server
from fixserve_patches.gateway.catalog import own_fixes

_ENGINES = "extensions/backends/vendor/_amphibian/app-mlx-generate*/bin/python"


def _pythons() -> list[Path]:
    """Return the Python of each version of the engine that is installed."""
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"]
    with suppress(OSError):
        pointer = (Path.home() / ".lmstudio-home-pointer").read_bytes()
        homes.append(Path.home() / os.fsdecode(pointer).strip())
    return sorted({python for home in homes for python in home.resolve().glob(_ENGINES)})


SERVER = Server(name="lm-studio", package="mlx_engine", app_pythons=_pythons)

FIXES = own_fixes(SERVER.name, "graceful-decode", "live-cache", "prompt-cache")
