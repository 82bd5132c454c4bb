"""What a plugin declares: fixes, the seams they use, and servers."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from fixserve.request_hooks import RequestHook


@dataclass(frozen=True)
class Seam:
    """An upstream attribute that a fix relies on, written `module:name` or `module:Class.name`.

    `parameters` are names that its signature must have, in that order. `versions` limits the
    seam to some releases, as a specifier such as `<0.31.2`.
    """

    target: str
    _: KW_ONLY
    parameters: Sequence[str] = ()
    versions: str = ""


@dataclass(frozen=True)
class Wrap(Seam):
    """A seam whose calls go to `wrapper(wrapped, instance, *args, **kwargs)`.

    `instance` is None for a plain function, and `wrapped` is already bound to it otherwise. A
    property's wrapper is called when it is read.
    """

    wrapper: Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class Fix:
    """One fault of one server, and its cure. Fixes apply in order: a later wrap is outermost.

    A `serving` fix waits until the server's `serving_module` is imported. A fix with `layers`
    runs in the gateway; each is a `fixserve.gateway.backend.Layer`, written `module:Class`.
    """

    id: str
    symptom: str
    remedy: str = ""
    affects: str = ""
    links: Sequence[str] = ()
    seams: Sequence[Seam] = ()
    wraps: Sequence[Wrap] = ()
    request_hooks: Sequence[RequestHook] = ()
    requires: Sequence[str] = ()
    serving: bool = False
    layers: Sequence[str] = ()

    @property
    def server(self) -> str:
        return self.id.partition(".")[0]

    @property
    def name(self) -> str:
        return self.id.partition(".")[2]


@dataclass(frozen=True, kw_only=True)
class Server:
    """A server or library that fixes attach to, and how to start it.

    Importing `package` triggers its fixes, and the version comes from `distribution`.
    `fixserve NAME ARGS` runs `python *launch ARGS`. `wraps` connect the server to the host
    (request hooks, errors, status); they go on last, whenever any of its fixes is on. If its
    web server is an optional part of the package, they wait for `serving_module` to be imported.

    With a `backend`, a `fixserve.gateway.backend.Backend` written `module:Class`, it is launched
    behind the gateway. A native server has a `program` in place of a package and a launch.
    `gateway_wraps` go on only behind the gateway, each if it can: see `fixserve.progress` and
    `fixserve.private_socket`.
    """

    name: str
    distribution: str = ""
    package: str = ""
    program: str = ""
    backend: str = ""
    serving_module: str | None = None
    launch: Sequence[str] = ()
    oldest: str = "0"
    newest_tested: str | None = None
    wraps: Sequence[Wrap] = ()
    gateway_wraps: Sequence[Wrap] = ()

    def runs_in_gateway(self, fix: Fix) -> bool:
        return bool(self.program or fix.layers)
