"""Applies the server's rules that depend on its address, since the child's is a private one."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from fixserve import ApiError, FixserveError
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.launcher import LOOPBACK
from fixserve.gateway.steps import AttemptInterruptedError
from fixserve_patches.llama_server.adapter.flags import Flags

_RUNS_COMMANDS = r"-ag|--(agent|tools|.*mcp).*"
_START_SECONDS = 120
_LOCAL_NAMES = ("localhost", "0.0.0.0", "::", "::1")


def refusal_to_start(
    program: Sequence[str], flags: Flags, variables: Mapping[str, str], hosts: Sequence[str]
) -> int | None:
    """Return the exit status with which the server refuses the public addresses, if it does.

    It is started with them, after a first one on which it cannot listen. It makes its checks before
    it listens, and listens before it loads a model.
    """
    is_private = all(host in (LOOPBACK, "localhost") or host.endswith(".sock") for host in hosts)
    if is_private or not flags.matches(_RUNS_COMMANDS):
        return None
    addresses = ",".join([os.path.join(os.devnull, "none.sock"), *hosts])
    # Its log tells how far it came, so the user's flags must not silence that.
    quiet = ("--host", "-lv", "--verbosity", "--log-verbosity", "--log-file")
    arguments = [word for word in flags.without(*quiet) if word != "--log-disable"]
    try:
        done = subprocess.run(
            [*program, *arguments, "-lv", "3", "--host", addresses],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_START_SECONDS,
        )
    except subprocess.TimeoutExpired:
        message = f"llama-server did not say within {_START_SECONDS} s whether its tools may be"
        raise FixserveError(f"{message} public. Try again, or use --host {LOOPBACK}.") from None
    if b"couldn't bind" in done.stdout:
        return None
    sys.stderr.buffer.write(done.stdout)
    return done.returncode or 1


class HostRule:
    """The server's rule against DNS rebinding.

    Unless all origins are allowed, a local client has to name a local host.
    """

    def __init__(self) -> None:
        self._is_known = False
        self._origins: list[str] | None = None

    async def check(self, child: ChildClient, host: str, *, wait: bool) -> None:
        """Raise ApiError for a `Host` that the server would refuse. `wait` lets it start first."""
        if _is_local(host):
            return
        if not self._is_known and (wait or child.supervisor.takes_reads):
            await self._learn(child)
        listed = (origin.strip().partition("://")[2].lower() for origin in self._origins or ())
        if self._origins is not None and not (host and host.lower() in listed):
            message = "Cross-origin request not allowed (see --cors-origins)"
            raise ApiError(message, status=403, code="host_not_allowed")

    async def _learn(self, child: ChildClient) -> None:
        """Ask as another site would. A server with the rule refuses, and lists its origins."""
        target = f"{child.backend.prefix}/health"
        foreign = [("Sec-Fetch-Site", "cross-site")]
        while not self._is_known:
            with suppress(AttemptInterruptedError):
                async with child.open("GET", target, foreign) as answer:
                    allowed = answer.headers.get("Access-Control-Allow-Origin", "")
                    self._origins = allowed.split(",") if answer.status == 403 else None
                    self._is_known = True


def _is_local(host: str) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    numbers = name.lower().removeprefix("::ffff:").split(".")
    is_address = len(numbers) == 4 and all(part.isascii() and part.isdigit() for part in numbers)
    return name.lower() in _LOCAL_NAMES or (is_address and numbers[0] == "127")
