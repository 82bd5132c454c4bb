"""Listens where the server would have, for as long as the child is kept running."""

import asyncio
import ipaddress
import logging
import os
import signal
import socket
import ssl
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import uvloop
from aiohttp import web

from fixserve.descriptors import allow_many_descriptors
from fixserve.errors import FixserveError
from fixserve.fix import Server
from fixserve.gateway import http_parsing
from fixserve.gateway.backend import Backend
from fixserve.gateway.chain import restarting_fix, with_layers_checked
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.child_process import ChildProcess
from fixserve.gateway.greeting import greet
from fixserve.gateway.handler import Handler
from fixserve.gateway.idle_memory import share_one_heap
from fixserve.gateway.launcher import Address
from fixserve.gateway.private_folder import private_folder
from fixserve.gateway.process_supervisor import ProcessSupervisor
from fixserve.gateway.request_gate import MAX_REQUESTS
from fixserve.gateway.steps import trace
from fixserve.host.selection import Decision, as_shown, remarks
from fixserve.host.settings import Settings

# A thread with a large job may keep the loop waiting for this long, each time that it wakes.
_SWITCH_SECONDS = 0.0002
# Clients may take this long to read what the child had written when it ended.
_LAST_READ_SECONDS = 30
_NO_KEY = (
    "WARNING: This server listens beyond loopback and has no API key, so anybody who can reach it "
    "can use it. Set FIXSERVE_API_KEY, or give the server --host 127.0.0.1."
)
Decisions = Sequence[Decision]


def run_gateway(server: Server, backend: Backend, decisions: Decisions, settings: Settings) -> int:
    """Run the gateway, and return the exit status of the last child, negative for a signal."""
    decisions = [with_layers_checked(decision) for decision in decisions]
    if settings.debug:
        trace.addHandler(logging.StreamHandler())
        trace.setLevel(logging.DEBUG)
    allow_many_descriptors()  # each request takes two
    if backend.catches_interrupt:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if not backend.listens():
        return uvloop.run(_keep_running(backend, decisions))
    if (status := backend.refusal_to_start()) is not None:
        return status
    sys.setswitchinterval(_SWITCH_SECONDS)
    share_one_heap()
    http_parsing.take_what_servers_take()
    with private_folder() as folder:
        return uvloop.run(_serve(server, backend, decisions, settings, folder))


async def _keep_running(backend: Backend, decisions: Decisions) -> int:
    async def has_started(_: ChildProcess) -> bool:
        return True

    supervisor = ProcessSupervisor(backend, has_started)
    supervisor.fix_id = restarting_fix([d.fix for d in decisions if d.active])
    _pass_signals_to(supervisor)
    return await supervisor.run()


def _pass_signals_to(supervisor: ProcessSupervisor) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, supervisor.stop, number)


async def _serve(
    server: Server, backend: Backend, decisions: Decisions, settings: Settings, folder: Path
) -> int:
    address = backend.address()
    child = ChildClient(backend, settings, tls=address.tls is not None, folder=folder)
    child.supervisor.fix_id = restarting_fix([d.fix for d in decisions if d.active])
    handler = Handler(server, decisions, child, backend)
    http = web.Server(handler, handler_cancellation=True, access_log=None, **http_parsing.LIMITS)
    runner = web.ServerRunner(http, shutdown_timeout=0.2)
    await runner.setup()
    closing = asyncio.ensure_future(_stop_listening(runner, child.supervisor))
    try:
        await _listen(runner, address)
        _pass_signals_to(child.supervisor)
        places = [_describe(bound, address) for bound in runner.addresses]
        heading = f"fixserve gateway for {server.name} {as_shown(backend.version)}"
        lines = [f"{heading}: listening on {', '.join(places)}", *remarks(decisions)]
        if not (settings.api_key or backend.keys()) and any(map(_is_public, runner.addresses)):
            lines.append(_NO_KEY)
        print(*lines, sep="\n", file=sys.stderr, flush=True)
        greeting = asyncio.ensure_future(greet(handler, child, places))
        sleeping = asyncio.ensure_future(handler.sleep.run())
        status = await child.supervisor.run()
        greeting.cancel()
        sleeping.cancel()
        deadline = time.monotonic() + _LAST_READ_SECONDS
        while not handler.is_idle and status != -signal.SIGKILL and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        return status
    finally:
        closing.cancel()
        if child.supervisor.process is not None:
            child.supervisor.process.send_signal(signal.SIGKILL)
        await runner.cleanup()
        await child.close()


async def _stop_listening(runner: web.ServerRunner, supervisor: ProcessSupervisor) -> None:
    """Free the address on a signal, as the servers do, so that the next one can start at once."""
    await supervisor.stopping.wait()
    for site in runner.sites:
        await site.stop()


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
            await _site(runner, host, address, ssl_context=context, backlog=MAX_REQUESTS).start()
        except (OSError, UnicodeError) as error:
            number = getattr(error, "errno", None) or 0
            cause = os.strerror(number) if number > 0 else error
            remedy = "Choose another --host or --port."
            message = f"Cannot listen on {host}:{address.port}: {cause}. {remedy}"
            raise FixserveError(message) from None


def _site(runner: web.ServerRunner, host: str, address: Address, **options: Any) -> web.BaseSite:
    if host.endswith(".sock"):
        return web.UnixSite(runner, host, **options)
    if host == "::" and address.dual_stack:
        both = socket.create_server(
            (host, address.port),
            family=socket.AF_INET6,
            reuse_port=address.reuse_port,
            dualstack_ipv6=socket.has_dualstack_ipv6(),
        )
        return web.SockSite(runner, both, **options)
    return web.TCPSite(runner, host, address.port, reuse_port=address.reuse_port, **options)


def _is_public(bound: str | tuple[str, int]) -> bool:
    if isinstance(bound, str):  # a Unix socket
        return False
    return not ipaddress.ip_address(bound[0].removeprefix("::ffff:")).is_loopback


def _describe(bound: str | tuple[str, int], address: Address) -> str:
    if isinstance(bound, str):
        return bound
    host = f"[{bound[0]}]" if ":" in bound[0] else bound[0]
    return f"{'https' if address.tls else 'http'}://{host}:{bound[1]}"
