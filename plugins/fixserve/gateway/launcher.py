"""How a server's process is started behind the gateway, and how it shows that it is ready."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NoReturn

from fixserve.errors import FixserveError
from fixserve.gateway.call import Call
from fixserve.host.settings import Settings
from fixserve.private_socket import FOLDER_VARIABLE, PORT_VARIABLE
from fixserve.protocol.chunk import Chunk

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Address:
    """A host that ends in `.sock` is a Unix socket. `tls` is a certificate's and a key's file.

    With `dual_stack`, the host `::` takes IPv4 clients too.
    """

    hosts: Sequence[str]
    port: int
    tls: tuple[str, str | None] | None = None
    reuse_port: bool = False
    dual_stack: bool = False


def port_number(value: object) -> int:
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
        """For a native server: its version, if that can be told."""
        return None

    def wants_gateway(self) -> bool:
        return not {"-h", "--help"} & set(self.arguments)

    def listens(self) -> bool:
        """False for a process that only works for another machine's. It is just kept running."""
        return True

    def refusal_to_start(self) -> int | None:
        """The exit status of a server that would not start on the public address. It says why."""
        return None

    def restarts_after(self, status: int) -> bool:
        """Whether a child that had started is worth starting again after this exit status."""
        return True

    def options(self, *names: str) -> dict[str, str]:
        """Those of the named flags that were given, read as argparse reads them."""
        parser = _QuietParser(add_help=False, argument_default=argparse.SUPPRESS)
        for name in names:
            parser.add_argument(f"--{name}")
        return vars(parser.parse_known_args(self.arguments)[0])

    def address(self) -> Address:
        """Where the server would have listened."""
        given = self.options("host", "port")
        port = port_number(given.get("port", self.default_port))
        return Address([given.get("host", self.default_host)], port)

    def command(self, port: int) -> tuple[list[str], dict[str, str]]:
        """The command and the variables that start the server on a private port."""
        private = ["--host", LOOPBACK, "--port", str(port)]
        return [*self.program, *self.arguments, *private], self.variables

    def private_command(self, port: int, folder: Path | None) -> tuple[list[str], dict[str, str]]:
        """As `command`, but with a socket in `folder` in place of the port, if the server can."""
        command, variables = self.command(port)
        if folder is not None:
            told = {FOLDER_VARIABLE: folder, PORT_VARIABLE: port}
            variables = variables | {name: str(value) for name, value in told.items()}
        return command, variables

    def add_defaults(self, variables: Mapping[str, str]) -> None:
        """For the child's environment, where the user has not chosen."""
        self.variables = {**variables, **self.variables}

    def keys(self) -> Sequence[str] | None:
        """The API keys in its settings, for the time that it cannot be asked. None is unknown."""
        return None

    def own_headers(self) -> list[tuple[str, str]]:
        """For the health route, on a server that wants its key there too."""
        return []

    def note_sent(self, call: Call) -> None:
        """This and the next two are for a server that cannot `report` the journal itself."""

    def note_first_event(self, call: Call, event: Chunk) -> bool:
        """It is offered each event of a stream until it returns True."""
        return True

    async def note_reply(self, call: Call, chunks: Sequence[Chunk]) -> None:
        """Of one attempt, before any fix sees it: all of it, or its first and its last events."""

    def is_ready(self, status: int, body: bytes) -> bool:
        """Judges the answer to the health route."""
        return True
