"""The types in which a plugin declares its cases and upstream releases for the matrix."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fixserve_compat.harness.lab import Lab


@dataclass(frozen=True)
class Check:
    """A claim that holds on a correct server, whether it held, and what was observed."""

    claim: str
    holds: bool
    observed: str = ""

    @classmethod
    def equal(cls, claim: str, observed: object, expected: object) -> "Check":
        """Return a check that holds if `observed` equals `expected`."""
        if observed == expected:
            return cls(claim, True, repr(observed))
        return cls(claim, False, f"{observed!r}, where {expected!r} is right")


Evidence = Iterable[Check]


@dataclass(frozen=True)
class Case:
    """Provokes one fault of `fix`. The fault shows when a check does not hold.

    An exception means that the case could not run, which is never a pass. `versions` leaves
    out the releases that lack what the case calls.
    """

    fix: str
    run: Callable[["Lab"], Evidence]
    _: KW_ONLY
    injected: bool = False
    versions: str = ""

    @property
    def name(self) -> str:
        return self.run.__name__.replace("_", "-")


@dataclass(frozen=True)
class Upstream:
    """A release of a server, with everything that it must be installed with.

    `pip` and `conda` are requirements for PyPI and for conda-forge. `latest` installs the
    newest release instead. `preload` names slow imports that are safe to make before a fork.
    For a native server that has to be compiled, `build` takes `pip` and returns the program's path.
    `complete` takes the folder of a new environment, and adds what its requirements leave out.
    It runs again when `recipe` changes.
    """

    server: str
    version: str
    _: KW_ONLY
    pip: Sequence[str] = ()
    conda: Sequence[str] = ()
    latest: Sequence[str] = ()
    preload: Sequence[str] = ()
    build: Callable[[Sequence[str]], str] | None = None
    complete: Callable[[Path], None] | None = None
    recipe: str = ""
