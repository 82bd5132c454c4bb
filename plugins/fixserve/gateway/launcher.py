"""Says how a server's process is started behind the gateway, and how it shows that it is ready."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NoReturn

from fixserve.errors import FixserveError
from fixserve.gateway.request import GatewayRequest
from fixserve.host.settings import Settings
from fixserve.private_socket import FOLDER_VARIABLE, PORT_VARIABLE
from fixserve.protocol.chunk import Chunk

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Address:
    """Says where a server listens. A host that ends in `.sock` is a Unix socket.

    `tls` is a certificate's and a key's file. With `dual_stack`, the host `::` takes IPv4 too.
    """

    hosts: Sequence[str]
    port: int
    tls: tuple[str, str | None] | None = None
    reuse_port: bool = False
    dual_stack: bool = False


def port_number(value: object) -> int:
    """Return a port that the user has given, or raise FixserveError."""
    text = str(value).strip()
    if not (text.isascii() and text.isdigit() and len(text) < 6 and int(text) < 2**16):
        raise FixserveError(f"The port must be a number from 0 to 65535, not {value!r}.")
    return int(text)


class _QuietParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise FixserveError(f"Cannot read the server's arguments: {message}. See its --help.")


class Launcher:
    """The half of a `Backend` that needs no running server."""

    default_host: ClassVar[str] = LOOPBACK
    default_port: ClassVar[int] = 8080
    # The first is the one that is asked.
    health_routes: ClassVar[Sequence[str]] = ("/health", "/v1/health")
    # Monitors and clients ask these again and again, so a GET of one does not wake a server.
    polled_routes: ClassVar[Sequence[str]] = (*health_routes, "/v1/models", "/models", "/metrics")
    settings = Settings()
    prefix = ""
    version = ""

    def __init__(
        self, program: Sequence[str], arguments: Sequence[str], variables: Mapping[str, str]
    ) -> None:
        self.program = list(program)
        self.arguments = list(arguments)
        self.variables = dict(variables)

    @classmethod
    def version_of(cls, binary: str) -> str | None:
        """Return the version of a native server, if that can be told."""
        return None

    def only_prints(self) -> bool:
        """Return whether the command prints something and ends, as for --help."""
        return bool({"-h", "--help"} & set(self.arguments))

    def wants_gateway(self) -> bool:
        """Return False for a command that is to run by itself."""
        return not self.only_prints()

    def can_sleep(self) -> bool:
        """Return False for a server that cannot be ended and started again by itself."""
        return True

    def listens(self) -> bool:
        """Return False for a process that only works for another machine's. It is kept running."""
        return True

    def refusal_to_start(self) -> int | None:
        """Return the exit status of a server that would not start on the public address."""
        return None

    def why_it_cannot_start(self) -> str | None:
        """Return the cause of a failed start and its remedy, if the server may not tell them."""
        return None

    def restarts_after(self, status: int) -> bool:
        """Return whether a child that had started is worth starting again after this status."""
        return True

    def options(self, *names: str) -> dict[str, str]:
        """Return those of the named flags that were given, read as argparse reads them."""
        parser = _QuietParser(add_help=False, argument_default=argparse.SUPPRESS)
        for name in names:
            parser.add_argument(f"--{name}")
        return vars(parser.parse_known_args(self.arguments)[0])

    def address(self) -> Address:
        """Return where the server would have listened."""
        given = self.options("host", "port")
        port = port_number(given.get("port", self.default_port))
        return Address([given.get("host", self.default_host)], port)

    def command(self, port: int) -> tuple[list[str], dict[str, str]]:
        """Return the command and the variables that start the server on a private port."""
        private = ["--host", LOOPBACK, "--port", str(port)]
        return [*self.program, *self.arguments, *private], self.variables

    def private_command(self, port: int, folder: Path | None) -> tuple[list[str], dict[str, str]]:
        """Return what `command` does, but for a socket in `folder`, if the server can use one."""
        command, variables = self.command(port)
        if folder is not None:
            told = {FOLDER_VARIABLE: folder, PORT_VARIABLE: port}
            variables = variables | {name: str(value) for name, value in told.items()}
        return command, variables

    def add_defaults(self, variables: Mapping[str, str]) -> None:
        """Set variables of the child's environment, where the user has not chosen."""
        self.variables = {**variables, **self.variables}

    def keys(self) -> Sequence[str] | None:
        """Return the API keys in its settings, for when it cannot be asked, or None if unknown."""
        return None

    def key_headers(self) -> list[tuple[str, str]]:
        """Return the header with the server's own key, or none if no key is known."""
        return [("Authorization", f"Bearer {key}") for key in self.keys() or ()][:1]

    def own_headers(self) -> list[tuple[str, str]]:
        """Return the headers for the health route, on a server that wants its key there too."""
        return []

    def note_sent(self, request: GatewayRequest) -> None:
        """See an attempt begin. This and the next two are for a server that cannot `report`."""

    def note_first_event(self, request: GatewayRequest, event: Chunk) -> bool:
        """See each event of a stream until this returns True."""
        return True

    async def note_reply(self, request: GatewayRequest, chunks: Sequence[Chunk]) -> None:
        """See an attempt's whole reply, or the first and the last events of its stream."""

    def is_ready(self, status: int, body: bytes) -> bool:
        """Judge the answer to the health route."""
        return True
