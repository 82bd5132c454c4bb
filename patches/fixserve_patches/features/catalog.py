"""Lists a server's fixes, with those that the gateway gives to all."""

from importlib import import_module

from fixserve import Fix
from fixserve_patches.features.choices import choices


def fixes_of(server: str, names: str) -> tuple[Fix, ...]:
    """Those of a Python server's own modules, then those that it gets from the gateway."""
    package = f"fixserve_patches.{server}.fixes".replace("-", "_")
    own = (import_module(f"{package}.{name.replace('-', '_')}") for name in names.split())
    shared = supervision(server), choices(server, requires=(f"{server}.supervision",))
    return (*(module.FIX.frozen() for module in own), *shared)


def supervision(
    server: str, *, streams: str = "A stream that has begun ends with an error."
) -> Fix:
    return Fix(
        id=f"{server}.supervision",
        symptom="A crash, a hang or a GPU's error ends the server for everybody.",
        remedy=(
            "The gateway restarts the server, holds new requests and retries those that have "
            f"sent nothing. {streams} A request that kills it twice alone is refused for a time."
        ),
        layers=("fixserve.gateway.supervision:Supervision",),
    )
