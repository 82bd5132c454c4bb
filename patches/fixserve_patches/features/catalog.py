"""Lists a server's fixes."""

from importlib import import_module

from fixserve import Fix
from fixserve_patches.features.choices import choices
from fixserve_patches.features.supervision import supervision


def fixes_of(server: str, names: str) -> tuple[Fix, ...]:
    """Those of a Python server's own modules, then those that it gets from the gateway."""
    package = f"fixserve_patches.{server}.fixes".replace("-", "_")
    own = (import_module(f"{package}.{name.replace('-', '_')}").FIX for name in names.split())
    return (*own, supervision(server), choices(server, requires=(f"{server}.supervision",)))
