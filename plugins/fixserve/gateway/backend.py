"""What a plugin tells the gateway: how its server is run, and what its fixes do on the way."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NoReturn

from fixserve.errors import ApiError, FixserveError
from fixserve.gateway import sse
from fixserve.gateway.delivery import Delivery
from fixserve.gateway.exchange import Call, Headers, Relay, Sink
from fixserve.request_hooks import ServerFacts

if TYPE_CHECKING:
    from fixserve.gateway.link import Link

LOOPBACK = "127.0.0.1"
STATUS_PATH = "/fixserve/status"


@dataclass(frozen=True)
class Address:
    """A host that ends in `.sock` is a Unix socket. `tls` is a certificate's and a key's file."""

    hosts: Sequence[str]
    port: int
    tls: tuple[str, str | None] | None = None
    reuse_port: bool = False


def port_number(value: object) -> int:
    text = str(value).strip()
    if not (text.isascii() and text.isdigit() and len(text) < 6 and int(text) < 2**16):
        raise FixserveError(f"The port must be a number from 0 to 65535, not {value!r}.")
    return int(text)


class _QuietParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise FixserveError(f"Cannot read the server's arguments: {message}. See its --help.")


class Backend:
    """The defaults suit a Python server with OpenAI's routes, `--host` and `--port`."""

    default_host: ClassVar[str] = LOOPBACK
    default_port: ClassVar[int] = 8080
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

    def own_headers(self) -> Headers:
        """For GET /health, on a server that wants its key there too."""
        return []

    def is_ready(self, status: int, body: bytes) -> bool:
        """Judges the answer to GET /health."""
        return True

    def computes(self, route: str) -> bool:
        """Whether a POST to this route only computes, so that it may be sent again."""
        return route.endswith(("/completions", "/embeddings")) or route.startswith("/extras/")

    async def progress(self, link: "Link", headers: Headers) -> object:
        """A value that changes while the server works, or None if it cannot tell."""
        status = await link.look(STATUS_PATH, headers)
        return (status.get("steps") or None) if isinstance(status, dict) else None

    async def facts(self, link: "Link", call: Call) -> ServerFacts:
        """For the request hooks of a native server."""
        return ServerFacts()

    def delivery(self, link: "Link", call: Call, sink: Sink) -> Delivery:
        return Delivery(call, sink)

    def error_event(self, call: Call, error: ApiError) -> bytes:
        return sse.encode(error.body())


class Layer:
    """A part of a fix that runs in the gateway, around each request that computes.

    Layers of earlier fixes are outermost. One that is `per_attempt` runs again when a request
    is tried again. `variables` are defaults for the child's environment.
    """

    per_attempt: ClassVar[bool] = False
    variables: ClassVar[Mapping[str, str]] = {}

    def __init__(self, link: "Link", fix_id: str) -> None:
        self.link = link
        self.fix_id = fix_id

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        await onward(call, sink)
