"""Applies the fixes of one imported server, and takes them off."""

from collections.abc import Iterable
from importlib import import_module, metadata
from typing import Any

from packaging.version import Version

from fixserve.fix import Fix, Server
from fixserve.host.patching import Patch, apply_all, undo_all
from fixserve.host.seams import SeamError, is_left_out
from fixserve.host.selection import UNKNOWN_VERSION, Decision, covers, decide
from fixserve.host.settings import Settings
from fixserve.journal.reporting import gateway_pipe
from fixserve.private_socket import MARK_SUFFIX, private_folder
from fixserve.progress import share
from fixserve.records import logger
from fixserve.seam import Seam, Step

_NO_PROGRESS = "fixserve: the gateway cannot see a hang: %s"


class Target:
    """A server in this process. It applies what it can of `fixes`, and never raises."""

    def __init__(self, server: Server, fixes: list[Fix], settings: Settings) -> None:
        self.server = server
        self.modules: set[str] = set()
        self.decisions: list[Decision] = []
        self._patches: list[Patch] = []
        self._steps: list[Step] = []
        self._gateway_folder = private_folder()
        self.version = _version_of(server)
        self._fixes = fixes
        self._settings = settings

    def apply(self, imported: str) -> list[Decision]:
        """Apply the fixes that were waiting for this module, and return what became of them."""
        serving_module = self.server.serving_module or self.server.package
        first_new = len(self.decisions)
        for fix in self._fixes:
            waits_for = serving_module if fix.serving else self.server.package
            if imported == waits_for and self.server.runs_inside(fix):
                self.decisions.append(self._decide(fix))
        if imported == self.server.package:
            self._connect_gateway()
        if imported == serving_module:
            has_active_fix = any(decision.active for decision in self.decisions)
            if has_active_fix and not self._connect_server():
                first_new = 0  # the earlier decisions have changed too
            self._mark_for_gateway()
        return self.decisions[first_new:]

    def _decide(self, fix: Fix) -> Decision:
        if self.version is None:
            why = f"cannot tell the version of {self.server.distribution}"
            return Decision(fix, "skipped", why)
        decision = decide(fix, self.server, self.version, self._settings, self._fixes)
        if decision.active and fix.layers and self._gateway_folder is None:
            return Decision(fix, "disabled", "its layers need the gateway")
        return self._apply_fix(decision) if decision.active else decision

    def undo(self) -> None:
        undo_all(self._patches)
        while self._steps:
            self._steps.pop().stage.clear()

    def status(self) -> dict[str, Any]:
        fixes = [decision.status() for decision in self.decisions]
        return {"name": self.server.name, "version": self.version, "fixes": fixes}

    def _apply_fix(self, decision: Decision) -> Decision:
        fix = decision.fix
        for earlier in self.decisions:
            if earlier.fix.id in fix.requires and earlier.state == "skipped":
                return Decision(fix, "skipped", f"needs {earlier.fix.id}, which was skipped")
        failure = self._apply([*fix.seams, *fix.wraps], fix.name)
        return Decision(fix, "skipped", failure) if failure else decision

    def _connect_server(self) -> bool:
        """Put on the server's own wraps, and return whether that worked.

        Without them no hook runs and no error is delivered, so all fixes then come off.
        """
        if failure := self._apply(self.server.wraps):
            self.undo()
            self.decisions = [
                Decision(each.fix, "skipped", failure) if each.active else each
                for each in self.decisions
            ]
            return False
        for wrap in self.server.optional_wraps:
            if failure := self._apply([wrap]):
                logger.warning("fixserve: hooks and the status will know less: %s", failure)
        return True

    def _connect_gateway(self) -> None:
        """Open the gateway's files at once, since a sweep of temporary files may remove them."""
        if self._gateway_folder is None:
            return
        gateway_pipe()
        try:
            share(self._gateway_folder)
        except OSError as error:
            logger.warning(_NO_PROGRESS, error)
        for wrap in self.server.gateway_wraps:
            if failure := self._apply([wrap]):
                logger.warning(_NO_PROGRESS, failure)
                return

    def _mark_for_gateway(self) -> None:
        """Leave a file for each active fix with layers, which act only once that is there."""
        for decision in self.decisions:
            if decision.active and decision.fix.layers and self._gateway_folder:
                (self._gateway_folder / f"{decision.fix.id}{MARK_SUFFIX}").touch()

    def _apply(self, parts: Iterable[Seam | Step], fix_name: str = "") -> str | None:
        """Put on all of the parts and return None, or put on none and return the reason."""
        version = self.version or "0"
        needed = [part for part in parts if covers(part.versions, version)]
        steps = [part for part in needed if isinstance(part, Step)]
        seams = [seam for seam in self._new_seams_of(steps) if covers(seam.versions, version)]
        seams += [part for part in needed if isinstance(part, Seam)]
        try:
            seams = [seam for seam in seams if not is_left_out(seam)]
            self._patches += apply_all(seams)
        except SeamError as error:
            return str(error)
        except Exception as error:
            return f"could not be applied: {type(error).__name__}: {error}"
        for step in steps:
            order = self.server.step_order
            step.stage.add(step.function, order.index(fix_name) if fix_name in order else -1)
        self._steps += steps
        self.modules.update(seam.target.partition(":")[0] for seam in seams)
        return None

    def _new_seams_of(self, steps: list[Step]) -> list[Seam]:
        """Return the seams of the steps' stages that no earlier step has put on, each once."""
        in_place = {id(seam) for step in self._steps for seam in step.stage.seams}
        needed = {id(seam): seam for step in steps for seam in step.stage.seams}
        return [seam for key, seam in needed.items() if key not in in_place]


def _version_of(server: Server) -> str | None:
    if not server.distribution:
        return UNKNOWN_VERSION
    # The package's `__version__` comes first: an app may bundle it without its metadata.
    declared = getattr(import_module(server.package.partition(".")[0]), "__version__", None)
    try:
        return str(Version(declared or metadata.version(server.distribution)))
    except (metadata.PackageNotFoundError, ValueError, TypeError):
        return None
