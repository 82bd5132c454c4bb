"""Defines what a plugin declares: fixes and servers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fixserve.host.settings import Settings
from fixserve.seam import Seam as Seam
from fixserve.seam import Step
from fixserve.seam import Wrap as Wrap
from fixserve.serving.pipeline import Hooks
from fixserve.serving.pipeline import RequestHook as RequestHook


@dataclass(frozen=True, kw_only=True)
class Fix(Hooks):
    """One fault of one server, and its cure: wraps, steps, hooks and layers, in any mix.

    The hooks and layers of an earlier fix run first, steps in their server's order, and the
    wrap of a later fix goes around an earlier one's. A `serving` fix waits until the server's
    `serving_module` is imported. A fix with `layers` needs the gateway, and its hooks run there;
    each is a `fixserve.gateway.backend.Layer`, written `module:Class`. One that is
    `on_any_release` applies even before the server's `oldest`. One that names a `setting` is off
    while that is 0 or not set. Its `notice` is what start-up says of it. A folder's
    fixserve.toml cannot turn off one that `is_guard`.
    """

    symptom: str
    remedy: str = ""
    affects: str = ""
    links: Sequence[str] = ()
    seams: Sequence[Seam] = ()
    wraps: Sequence[Wrap | Step] = ()
    requires: Sequence[str] = ()
    serving: bool = False
    layers: Sequence[str] = ()
    on_any_release: bool = False
    setting: str = ""
    notice: Callable[[Settings], str] | None = None
    is_guard: bool = False

    @property
    def server(self) -> str:
        return self.id.partition(".")[0]

    @property
    def name(self) -> str:
        return self.id.partition(".")[2]

    @property
    def all_seams(self) -> list[Seam]:
        """Its own, and those of its stages."""
        groups = (part.stage.seams if isinstance(part, Step) else [part] for part in self.wraps)
        return [*self.seams, *(seam for group in groups for seam in group)]


@dataclass(frozen=True, kw_only=True)
class Server:
    """A server or library that fixes attach to, and how to start it.

    Importing `package` triggers its fixes, and the version comes from `distribution`.
    `fixserve NAME ARGS` runs `python *launch ARGS`. `wraps` connect the server to the host
    (hooks, errors, status); they go on last, whenever any of its fixes is on, and no fix applies
    without them. Each of `optional_wraps` goes on if it can. If its web server is an optional
    part of the package, both wait for `serving_module` to be imported.

    With a `backend`, a `fixserve.gateway.backend.Backend` written `module:Class`, it is launched
    behind the gateway. A native server has a `program` in place of a package and a launch.
    `gateway_wraps` go on only behind the gateway, up to the first that cannot: see
    `fixserve.progress` and `fixserve.private_socket`.

    `step_order` names its fixes in the order in which their steps run at every stage. The steps
    of any other fix, and the server's own, run before them.

    `commands` are the scripts that its package puts on PATH, which lead to its Python. The user is
    told the `install_command` if it is not found. `check_installation` gets its Python before a
    launch, and raises `FixserveError` if the server cannot run there. `shared_flags` are flags of
    fixserve's that the server is known to have too.

    An app that brings its own Python has `app_pythons`, which gives the interpreters that are in
    its usual places. Its users install it, and it may have no distribution, and so no version.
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
    wraps: Sequence[Seam | Step] = ()
    optional_wraps: Sequence[Wrap | Step] = ()
    gateway_wraps: Sequence[Wrap | Step] = ()
    step_order: Sequence[str] = ()
    app_pythons: Callable[[], Iterable[Path]] | None = None
    commands: Sequence[str] = ()
    shared_flags: Sequence[str] = ()
    install_command: str = ""
    check_installation: Callable[[str], None] | None = None

    def runs_in_gateway(self, fix: Fix) -> bool:
        return bool(self.program or fix.layers)

    def runs_inside(self, fix: Fix) -> bool:
        return not self.program and bool(fix.wraps or fix.seams or not fix.layers)
