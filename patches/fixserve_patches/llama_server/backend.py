"""How the gateway runs llama-server."""

import re
from collections.abc import Mapping, Sequence

from fixserve import ApiError, ServerFacts
from fixserve.gateway.backend import LOOPBACK, Address, Backend, port_number
from fixserve.gateway.delivery import Delivery
from fixserve.gateway.exchange import Call, Headers, Sink
from fixserve.gateway.link import Link
from fixserve_patches.llama_server import version
from fixserve_patches.llama_server.dialects import DIALECTS
from fixserve_patches.llama_server.flags import Flags
from fixserve_patches.llama_server.resume import Resumption
from fixserve_patches.llama_server.setup import setup_of

_ONLY_PRINTS = (
    "-h --help --usage --version --license -cl --cache-list --completion-bash --list-devices"
)
_ALSO_COMPUTE = re.compile(
    r"(/v1)?/(embeddings?|rerank(ing)?|audio/(transcriptions|speech)|tts|(de)?tokenize"
    r"|apply-template|.*/(count|input)_tokens)"
)


class LlamaServer(Backend):
    def __init__(
        self, program: Sequence[str], arguments: Sequence[str], variables: Mapping[str, str]
    ) -> None:
        super().__init__(program, arguments, variables)
        self.flags = Flags(arguments, variables)
        self.prefix = self.flags.value("--api-prefix API_PREFIX") or ""
        self._probes = 0

    @classmethod
    def version_of(cls, binary: str) -> str | None:
        return version.version_of(binary)

    def wants_gateway(self) -> bool:
        return not self.flags.switch(_ONLY_PRINTS)

    def address(self) -> Address:
        hosts = (self.flags.value("--host HOST") or LOOPBACK).split(",")
        key = self.flags.value("--ssl-key-file SSL_KEY_FILE")
        certificate = self.flags.value("--ssl-cert-file SSL_CERT_FILE")
        return Address(
            [host.strip() for host in hosts if host.strip()] or [LOOPBACK],
            port_number(self.flags.value("--port PORT") or self._default_port()),
            (certificate, key) if certificate and key else None,
            bool(self.flags.switch("--reuse-port REUSE_PORT")),
        )

    def _default_port(self) -> object:
        """It differs between builds."""
        usage = version.output_of(self.program[0], "--help")
        found = re.search(r"^--port .*\(default: ([0-9]+)\)", usage, re.MULTILINE)
        return found[1] if found else self.default_port

    def command(self, port: int) -> tuple[list[str], dict[str, str]]:
        # Last, because a preset such as --gpt-oss-20b-default sets a port too.
        arguments = [
            *self.flags.without("--host", "--port"),
            "--host",
            LOOPBACK,
            "--port",
            str(port),
        ]
        public = ("LLAMA_ARG_HOST", "LLAMA_ARG_PORT")
        return [*self.program, *arguments], {
            k: v for k, v in self.variables.items() if k not in public
        }

    def is_ready(self, status: int, body: bytes) -> bool:
        return status != 503

    def computes(self, route: str) -> bool:
        return route in DIALECTS or bool(_ALSO_COMPUTE.fullmatch(route))

    async def progress(self, link: Link, headers: Headers) -> object:
        """The main loop answers /slots between two batches, so any answer is progress."""
        if await link.look("/slots", headers) is None:
            return None
        self._probes += 1
        return self._probes

    async def facts(self, link: Link, call: Call) -> ServerFacts:
        return ServerFacts(context_size=(await setup_of(link, call)).context or None)

    def delivery(self, link: Link, call: Call, sink: Sink) -> Delivery:
        return Resumption(link, call, sink) if call.route in DIALECTS else Delivery(call, sink)

    def error_event(self, call: Call, error: ApiError) -> bytes:
        if dialect := DIALECTS.get(call.route):
            return dialect.error_event(error)
        return super().error_event(call, error)
