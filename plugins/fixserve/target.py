"""The fixes of one imported server."""

from importlib import import_module, metadata
from typing import Any

from packaging.version import Version

from fixserve import progress
from fixserve.events import logger
from fixserve.fix import Fix, Seam, Server
from fixserve.patching import Patch, apply_all, undo_all
from fixserve.private_socket import private_folder
from fixserve.request_hooks import RequestHook
from fixserve.seams import SeamError
from fixserve.selection import Decision, covers, decide
from fixserve.settings import Settings


class Target:
    """Applies what it can of `fixes` and keeps the reason for each. Never raises."""

    def __init__(self, server: Server, fixes: list[Fix], settings: Settings) -> None:
        self.server = server
        self.modules: set[str] = set()
        self.decisions: list[Decision] = []
        self._patches: list[Patch] = []
        self.version = _version_of(server)
        self._fixes = fixes
        self._settings = settings

    def apply(self, imported: str) -> list[Decision]:
        """Apply the fixes that were waiting for this module, and return what became of them."""
        serving_module = self.server.serving_module or self.server.package
        decided = len(self.decisions)
        for fix in self._fixes:
            if imported == (serving_module if fix.serving else self.server.package):
                self.decisions.append(self._decide(fix))
        if imported == self.server.package:
            self._connect_gateway()
        if imported == serving_module and any(decision.active for decision in self.decisions):
            decided = decided if self._connect_server() else 0
        return self.decisions[decided:]

    def _decide(self, fix: Fix) -> Decision:
        if self.version is None:
            return Decision(
                fix, "skipped", f"cannot tell the version of {self.server.distribution}"
            )
        decision = decide(fix, self.server, self.version, self._settings, self._fixes)
        return self._apply_fix(decision) if decision.active else decision

    def request_hooks(self) -> list[tuple[str, RequestHook]]:
        active = (decision.fix for decision in self.decisions if decision.active)
        return [(fix.id, hook) for fix in active for hook in fix.request_hooks]

    def undo(self) -> None:
        undo_all(self._patches)

    def status(self) -> dict[str, Any]:
        fixes = [decision.status() for decision in self.decisions]
        return {"name": self.server.name, "version": self.version, "fixes": fixes}

    def _apply_fix(self, decision: Decision) -> Decision:
        fix = decision.fix
        for earlier in self.decisions:
            if earlier.fix.id in fix.requires and earlier.state == "skipped":
                return Decision(fix, "skipped", f"needs {earlier.fix.id}, which was skipped")
        failure = self._apply([*fix.seams, *fix.wraps])
        return Decision(fix, "skipped", failure) if failure else decision

    def _connect_server(self) -> bool:
        """Without these wraps no hook runs and no error is delivered, so all fixes come off."""
        if failure := self._apply(list(self.server.wraps)):
            self.undo()
            self.decisions = [
                Decision(d.fix, "skipped", failure) if d.active else d for d in self.decisions
            ]
        return not failure

    def _connect_gateway(self) -> None:
        if (folder := private_folder()) is None or not folder.is_dir():
            return
        progress.share(folder)
        for wrap in self.server.gateway_wraps:
            if failure := self._apply([wrap]):
                logger.warning("fixserve: the gateway does without a wrap: %s", failure)

    def _apply(self, seams: list[Seam]) -> str | None:
        needed = [seam for seam in seams if covers(seam.versions, self.version or "0")]
        try:
            self._patches += apply_all(needed)
        except SeamError as error:
            return str(error)
        except Exception as error:
            return f"could not be applied: {type(error).__name__}: {error}"
        self.modules.update(seam.target.partition(":")[0] for seam in needed)
        return None


def _version_of(server: Server) -> str | None:
    # The package's own word comes first: an app may bundle it without its metadata.
    declared = getattr(import_module(server.package), "__version__", None)
    try:
        return str(Version(declared or metadata.version(server.distribution)))
    except (metadata.PackageNotFoundError, ValueError, TypeError):
        return None
