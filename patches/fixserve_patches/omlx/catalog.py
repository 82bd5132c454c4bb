"""The app and its fixes."""

import os
from collections.abc import Iterator
from pathlib import Path

from fixserve import Server
from fixserve_patches.gateway.catalog import own_fixes
from fixserve_patches.omlx.adapter.scheduler import MODULE

# Where the bundle has kept its Python, the latest first.
_IN_BUNDLE = ("Resources/Python", "Python", "Frameworks")


def _pythons() -> Iterator[Path]:
    """Yield the places where the app's bundle or Homebrew may keep its Python."""
    for applications in (Path("/Applications"), Path.home() / "Applications"):
        for folder in _IN_BUNDLE:
            yield from applications.glob(f"oMLX.app/Contents/{folder}/cpython-3*/bin/python3")
    for brew in {os.environ.get("HOMEBREW_PREFIX") or "/opt/homebrew", "/opt/homebrew"}:
        yield Path(brew, "opt/omlx/libexec/bin/python")


SERVER = Server(
    name="omlx",
    distribution="omlx",
    package=MODULE.path,  # the package itself loads lazily, so that its commands start at once
    newest_tested="0.4.5",
    # The seed shows the whole conversation to every processor, also to the one that steers a retry.
    step_order=("token-buffer-seed", "penalty-window", "graceful-decode"),
    app_pythons=_pythons,
)

FIXES = own_fixes(SERVER.name, "token-buffer-seed", "penalty-window", "graceful-decode")
