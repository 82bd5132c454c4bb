"""Listens where the server would have, for as long as the child is kept running."""

import asyncio
import os
import resource
import signal
import ssl
import sys
from collections.abc import Sequence
from contextlib import suppress

import uvloop
from aiohttp import web

from fixserve.errors import FixserveError
from fixserve.fix import Server
from fixserve.gateway.backend import Address, Backend
from fixserve.gateway.child import Child
from fixserve.gateway.handler import Handler
from fixserve.gateway.keeper import Keeper
from fixserve.gateway.link import Link
from fixserve.selection import Decision, summary
from fixserve.settings import Settings

# Each request takes two descriptors, and macOS starts a process with 256.
_DESCRIPTORS = 4096


def run_gateway(
    server: Server, backend: Backend, decisions: Sequence[Decision], settings: Settings
) -> int:
    """Returns the exit status of the last child, negative for a signal."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < _DESCRIPTORS:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (_DESCRIPTORS, hard))
    if not backend.listens():
        return uvloop.run(_keep_running(backend, decisions))
    return uvloop.run(_serve(server, backend, decisions, settings))


async def _keep_running(backend: Backend, decisions: Sequence[Decision]) -> int:
    async def has_started(_: Child) -> bool:
        return True

    keeper = Keeper(backend, has_started)
    supervising = (d.fix.id for d in decisions if d.active and d.fix.name == "supervision")
    keeper.supervisor = next(supervising, None)
    _pass_signals_to(keeper)
    return await keeper.run()


def _pass_signals_to(keeper: Keeper) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, keeper.stop, number)


async def _serve(
    server: Server, backend: Backend, decisions: Sequence[Decision], settings: Settings
) -> int:
    address = backend.address()
    link = Link(backend, settings, tls=address.tls is not None)
    handler = Handler(server, decisions, link)
    runner = web.ServerRunner(
        web.Server(handler, handler_cancellation=True, access_log=None), shutdown_timeout=0.2
    )
    await runner.setup()
    try:
        await _listen(runner, address)
        _pass_signals_to(link.keeper)
        places = ", ".join(_describe(bound, address) for bound in runner.addresses)
        heading = f"fixserve gateway for {server.name} {backend.version}: listening on {places}"
        print(heading, *summary(decisions), sep="\n", file=sys.stderr, flush=True)
        return await link.keeper.run()
    finally:
        if link.keeper.child is not None:
            link.keeper.child.send_signal(signal.SIGKILL)
        await runner.cleanup()
        await link.session.close()


async def _listen(runner: web.ServerRunner, address: Address) -> None:
    context = None
    if address.tls:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(*address.tls)
        except OSError as error:
            raise FixserveError(f"Cannot load the TLS certificate and key: {error}.") from None
    for host in address.hosts:
        try:
            if host.endswith(".sock"):
                await web.UnixSite(runner, host, ssl_context=context).start()
            else:
                await web.TCPSite(
                    runner, host, address.port, ssl_context=context, reuse_port=address.reuse_port
                ).start()
        except (OSError, UnicodeError) as error:
            number = getattr(error, "errno", None) or 0
            cause = os.strerror(number) if number > 0 else error
            remedy = "Choose another --host or --port."
            message = f"Cannot listen on {host}:{address.port}: {cause}. {remedy}"
            raise FixserveError(message) from None


def _describe(bound: str | tuple[str, int], address: Address) -> str:
    if isinstance(bound, str):
        return bound
    host = f"[{bound[0]}]" if ":" in bound[0] else bound[0]
    return f"{'https' if address.tls else 'http'}://{host}:{bound[1]}"
