"""What the start-up stub runs once a target package has been imported.

`fixserve enable` copies the stub into other environments, so keep this function's name and call.
"""

import sys
from collections.abc import Iterable
from importlib.metadata import Distribution, DistributionFinder, MetadataPathFinder
from typing import Any

from fixserve.boot._fixserve_boot import Lender
from fixserve.errors import FixserveError
from fixserve.host.activation import start
from fixserve.host.registry import Registry, entry_points
from fixserve.host.settings import load_settings

_GRAMMARS = "llguidance"


class _LentMetadata(DistributionFinder):
    """llguidance looks up its own version as it is imported."""

    def __init__(self, paths: list[str]) -> None:
        self._paths = paths

    def find_spec(self, *arguments: object) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterable[Distribution]:
        if getattr(context, "name", None) != _GRAMMARS:
            return ()
        return MetadataPathFinder.find_distributions(self.Context(name=_GRAMMARS, path=self._paths))


def activate_at_startup(lender: Lender, announce: bool) -> None:
    settings = load_settings()
    points = entry_points(lender.paths)
    lender.names.update(point.module.partition(".")[0] for point in points)
    lender.names.add(_GRAMMARS)
    sys.meta_path.append(_LentMetadata(lender.paths))
    registry = Registry((point.name, point.load) for point in points)
    try:
        start(registry, settings, announce=announce, on_import=True)
    except FixserveError as error:
        if settings.strict:
            raise SystemExit(f"fixserve: {error}") from None
        raise
