"""The fixes of one imported server."""

from importlib import import_module, metadata
from typing import Any

from packaging.version import Version

from fixserve import events
from fixserve.fix import Fix, Seam, Server
from fixserve.patching import Patch, apply_all, undo_all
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
        for fix in fixes:
            if self.version is None:
                reason = f"cannot tell the version of {server.distribution}"
                self.decisions.append(Decision(fix, "skipped", reason))
            else:
                decision = decide(fix, server, self.version, settings, fixes)
                self.decisions.append(self._apply_fix(decision) if decision.active else decision)
        if any(decision.active for decision in self.decisions):
            self._connect_server()

    def request_hooks(self) -> list[tuple[str, RequestHook]]:
        active = (decision.fix for decision in self.decisions if decision.active)
        return [(fix.id, hook) for fix in active for hook in fix.request_hooks]

    def undo(self) -> None:
        undo_all(self._patches)

    def status(self) -> dict[str, Any]:
        fixes = [
            {"id": d.fix.id, "state": d.state, "reason": d.reason}
            | {"events": events.actions_of(d.fix.id)}
            for d in self.decisions
        ]
        return {"name": self.server.name, "version": self.version, "fixes": fixes}

    def _apply_fix(self, decision: Decision) -> Decision:
        fix = decision.fix
        for earlier in self.decisions:
            if earlier.fix.id in fix.requires and earlier.state == "skipped":
                return Decision(fix, "skipped", f"needs {earlier.fix.id}, which was skipped")
        failure = self._apply([*fix.seams, *fix.wraps])
        return Decision(fix, "skipped", failure) if failure else decision

    def _connect_server(self) -> None:
        """Without these wraps no hook runs and no error is delivered, so all fixes come off."""
        if failure := self._apply(list(self.server.wraps)):
            self.undo()
            self.decisions = [
                Decision(d.fix, "skipped", failure) if d.active else d for d in self.decisions
            ]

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
