"""What a plugin tells the gateway: how its server is run, and what its fixes do on the way."""

import argparse
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NoReturn

from fixserve import private_socket, progress
from fixserve.errors import ApiError, FixserveError
from fixserve.gateway import sse
from fixserve.gateway.delivery import Delivery
from fixserve.gateway.exchange import Call, Headers, Relay, Sink
from fixserve.request_hooks import ServerFacts
from fixserve.settings import Settings

if TYPE_CHECKING:
    from fixserve.gateway.link import Link

LOOPBACK = "127.0.0.1"
STATUS_PATH = "/fixserve/status"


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


class Backend:
    """The defaults suit a Python server with OpenAI's routes, `--host` and `--port`."""

    default_host: ClassVar[str] = LOOPBACK
    default_port: ClassVar[int] = 8080
    # Matches the errors after which the server may be unable to compute at all.
    compute_error: ClassVar[re.Pattern[bytes] | None] = None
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
            told = {private_socket.FOLDER_VARIABLE: folder, private_socket.PORT_VARIABLE: port}
            variables = variables | {name: str(value) for name, value in told.items()}
        return command, variables

    def add_defaults(self, variables: Mapping[str, str]) -> None:
        """For the child's environment, where the user has not chosen."""
        self.variables = {**variables, **self.variables}

    def keys(self) -> Sequence[str] | None:
        """The API keys in its settings, for the time that it cannot be asked. None is unknown."""
        return None

    async def check_host(self, link: "Link", host: str, *, wait: bool) -> None:
        """Raises ApiError for a `Host` that the server would refuse on a loopback address."""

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
        """A value that changes with each step of the model.

        None if the model is not at work, or if that cannot be told. The server is then left alone.
        """
        child = await link.keeper.ready()
        return child.folder and progress.read(child.folder)

    def smallest_requests(self, call: Call) -> Sequence[tuple[str, Mapping[str, object]]]:
        """Routes and bodies. Any model that `call` can name serves one of them."""
        return ()

    async def cannot_compute(self, link: "Link", call: Call) -> bool:
        """Whether the server fails whatever it is asked, after `call` got a `compute_error`."""
        model = {"model": call.body["model"]} if "model" in call.body else {}
        for route, body in self.smallest_requests(call):
            status, answer = await link.probe(route, call.headers, {**model, **body})
            if status in (0, 200):
                return False
            if self.compute_error and self.compute_error.search(answer):
                return True
        return False

    def outlives_client(self, call: Call) -> bool:
        """Whether the server goes on with a request whose client has left."""
        return False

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
