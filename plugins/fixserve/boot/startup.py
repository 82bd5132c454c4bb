"""Activates fixserve for the start-up stub, once a target package has been imported.

`fixserve enable` copies the stub into other environments, so the name and the parameters of
`activate_at_startup` must not change.
"""

import sys
from collections.abc import Iterable
from importlib.metadata import Distribution, DistributionFinder, MetadataPathFinder
from typing import Any

from fixserve.boot._fixserve_boot import Lender
from fixserve.errors import FixserveError
from fixserve.host.activation import check_setup, start
from fixserve.host.registry import Registry, entry_points
from fixserve.host.settings import FILE_NAME, Settings, load_settings

_LLGUIDANCE = "llguidance"


class _LentMetadata(DistributionFinder):
    """Finds the metadata of a lent llguidance, which looks up its own version on import."""

    def __init__(self, paths: list[str]) -> None:
        self._paths = paths

    def find_spec(self, *arguments: object) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterable[Distribution]:
        if getattr(context, "name", None) != _LLGUIDANCE:
            return ()
        return MetadataPathFinder.find_distributions(
            self.Context(name=_LLGUIDANCE, path=self._paths)
        )


def activate_at_startup(lender: Lender, announce: bool) -> None:
    settings = load_settings(with_folder_file=False)
    points = entry_points(lender.paths)
    lender.names.update(point.module.partition(".")[0] for point in points)
    lender.names.add(_LLGUIDANCE)
    sys.meta_path.append(_LentMetadata(lender.paths))
    registry = Registry((point.name, point.load) for point in points)
    try:
        check_setup(registry, settings)
        settings = _with_folder_file(registry, settings)
        start(registry, settings, announce=announce, on_import=True)
    except FixserveError as error:
        if settings.strict:
            raise SystemExit(f"fixserve: {error}") from None
        raise


def _with_folder_file(registry: Registry, fallback: Settings) -> Settings:
    """Return the settings with the current folder's file, or `fallback` if that file is wrong.

    Any other error lets the program run with no fixes. If this one did too, a broken file in a
    folder could turn every guard off.
    """
    try:
        settings = load_settings()
        check_setup(registry, settings)
    except Exception as error:
        if fallback.strict:
            raise SystemExit(f"fixserve: {error}") from None
        print(f"fixserve: the current folder's {FILE_NAME} is not used: {error}", file=sys.stderr)
        return fallback
    return settings
