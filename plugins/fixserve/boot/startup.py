"""What the start-up stub runs once a target package has been imported.

`fixserve enable` copies the stub into other environments, so keep this function's name and call.
"""

from fixserve.boot._fixserve_boot import Lender
from fixserve.errors import FixserveError
from fixserve.host.activation import start
from fixserve.host.registry import Registry, entry_points
from fixserve.host.settings import load_settings


def activate_at_startup(lender: Lender, announce: bool) -> None:
    settings = load_settings()
    points = entry_points(lender.paths)
    lender.names.update(point.module.partition(".")[0] for point in points)
    registry = Registry((point.name, point.load) for point in points)
    try:
        start(registry, settings, announce=announce, on_import=True)
    except FixserveError as error:
        if settings.strict:
            raise SystemExit(f"fixserve: {error}") from None
        raise
