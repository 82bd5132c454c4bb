"""Says how the gateway runs llama-server."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from fixserve import Chunk, ServerFacts, private_socket
from fixserve.gateway.backend import Backend, Layer
from fixserve.gateway.bodies import off_loop
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.launcher import LOOPBACK, Address, port_number
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.retrying import RetryPlan
from fixserve.journal.facts import Facts
from fixserve.protocol.chunk import Headers
from fixserve.protocol.dialect import Dialect
from fixserve_patches.llama_server.adapter import exposure, journal, router, version
from fixserve_patches.llama_server.adapter.conversations import Conversations, conversation_of
from fixserve_patches.llama_server.adapter.dialects import DIALECTS
from fixserve_patches.llama_server.adapter.flags import Flags, read_config
from fixserve_patches.llama_server.adapter.instance import Instance, instance_of
from fixserve_patches.llama_server.adapter.model_paths import missing_file
from fixserve_patches.llama_server.adapter.model_watch import look_at_the_model
from fixserve_patches.llama_server.adapter.prefills import Prefills
from fixserve_patches.llama_server.adapter.progress import SlotWatch
from fixserve_patches.llama_server.adapter.prompts import ONLY_READ, check_count, prompt_of
from fixserve_patches.llama_server.adapter.resume import Resumption
from fixserve_patches.shared.checkpoints.tokens import common_length, pack

_PRINTS = "-h --help --usage --version --license -cl --cache-list --completion-bash --list-devices"
_ALSO_COMPUTE = re.compile(
    r"(/v1)?/(embeddings?|rerank(ing)?|audio/(transcriptions|speech)|tts|(de)?tokenize"
    r"|apply-template|.*/(count|input)_tokens|responses)|/v1/messages"
)
_TLS_FLAGS = ("--ssl-key-file", "--ssl-cert-file")
_FLAG_OF_VARIABLE = {"LLAMA_ARG_CHECKPOINT_MIN_SPACING_NT": "-cms --checkpoint-min-step"}


class LlamaServer(Backend):
    """Starts llama-server at a private address, and tells the gateway about its routes."""

    compute_error = re.compile(rb'"message":"[^"]*Compute error')
    polled_routes = (*Backend.polled_routes, "/props", "/slots", "/lora-adapters")

    def __init__(
        self, program: Sequence[str], arguments: Sequence[str], variables: Mapping[str, str]
    ) -> None:
        super().__init__(program, arguments, variables)
        self.flags = Flags(arguments, variables, read_config(self._config_files()))
        self.prefix = self.flags.value("--api-prefix API_PREFIX") or ""
        self._slots = SlotWatch()
        self._prefills = Prefills()
        self._host_rule = exposure.HostRule()
        self._batch_flags: list[str] = []
        # These turn on fixserve's choice of drafts. They change no state, and so are not `flags`.
        self.draft_flags: Sequence[str] = ()

    @classmethod
    def version_of(cls, binary: str) -> str | None:
        return version.version_of(binary)

    @cached_property
    def _usage(self) -> str:
        return version.output_of(self.program[0], "--help")

    def _config_files(self) -> list[str]:
        """Return the config.ini files that the server will read. Only later builds read any."""
        home = self.variables.get("XDG_CONFIG_HOME") or Path.home() / ".config"
        places = (Path(folder, "llama.cpp", "config.ini") for folder in ("/etc", home))
        found = [str(path) for path in places if path.is_file()]
        return found if found and version.reads_config_files(self.program[0]) else []

    def only_prints(self) -> bool:
        return bool(Flags(self.arguments, {}).switch(_PRINTS))

    def address(self) -> Address:
        named = (host.strip() for host in (self.flags.value("--host HOST") or "").split(","))
        hosts = [host for host in named if host] or [LOOPBACK]
        key = self.flags.value("--ssl-key-file SSL_KEY_FILE")
        certificate = self.flags.value("--ssl-cert-file SSL_CERT_FILE")
        return Address(
            hosts,
            port_number(
                self._port_on_vertex() or self.flags.value("--port PORT") or self._default_port()
            ),
            (certificate, key) if certificate and key else None,
            bool(self.flags.switch("--reuse-port REUSE_PORT")),
            dual_stack=sum(not host.endswith(".sock") for host in hosts) == 1,
        )

    def _port_on_vertex(self) -> str | None:
        """Return the port that Google's Vertex AI prescribes, if the server runs there."""
        is_there = self.variables.get("AIP_MODE") == "PREDICTION"
        if not is_there:
            return None
        return self.variables.get("AIP_HTTP_PORT") or "8080"

    def _default_port(self) -> object:
        """Return the server's default port, which differs between builds."""
        found = re.search(r"^--port .*\(default: ([0-9]+)\)", self._usage, re.MULTILINE)
        return found[1] if found else self.default_port

    def refusal_to_start(self) -> int | None:
        hosts = self.address().hosts
        return exposure.refusal_to_start(self.program, self.flags, self.variables, hosts)

    def why_it_cannot_start(self) -> str | None:
        # On a busy machine the server may exit before its logging thread has written anything.
        path = missing_file(self.flags)
        return path and f"There is no model file at {path!r}. Give -m the path of a GGUF file."

    async def check_host(self, child: ChildClient, host: str, *, wait: bool) -> None:
        await self._host_rule.check(child, host, wait=wait)

    def add_defaults(self, variables: Mapping[str, str]) -> None:
        # A variable would beat config.ini.
        unset = {}
        for name, value in variables.items():
            spellings = f"{name} {_FLAG_OF_VARIABLE.get(name, '')}"
            if not self.flags.values(spellings):
                unset[name] = value
        super().add_defaults(unset)

    def command(self, port: int) -> tuple[list[str], dict[str, str]]:
        return self._command(LOOPBACK, port)

    def private_command(self, port: int, folder: Path | None) -> tuple[list[str], dict[str, str]]:
        if folder is None or not (version.is_supported(self.version) or ".sock" in self._usage):
            return self.command(port)
        socket = str(folder / private_socket.FILE_NAME)
        if self.flags.switch("--connect CONNECT"):  # its tunnel needs a port
            return self._command(f"{socket},{LOOPBACK}", port, without_tls=True)
        return self._command(socket, port, without_tls=True)

    def _command(
        self, host: str, port: int, *, without_tls: bool = False
    ) -> tuple[list[str], dict[str, str]]:
        arguments = self.flags.without("--host", "--port")
        if without_tls and self.address().tls:  # it ends at the gateway
            arguments = self.flags.without("--host", "--port", *_TLS_FLAGS)
            arguments += [word for flag in _TLS_FLAGS for word in (flag, "")]
        # As a default of the server's own, this reaches the routes that pass on no such field.
        window = self.settings.penalty_window or 0
        if window > 0:
            arguments = ["--repeat-last-n", str(window), *arguments]
        arguments += [*self._batch_flags, *self.draft_flags]
        public = ("LLAMA_ARG_HOST", "LLAMA_ARG_PORT")
        variables = {name: value for name, value in self.variables.items() if name not in public}
        # Last, because a preset such as --gpt-oss-20b-default sets a port too.
        return [*self.program, *arguments, "--host", host, "--port", str(port)], variables

    def add_arguments(self, *words: str) -> None:
        """Add to the server's command line, from its next start on."""
        self.arguments += words
        self.flags = Flags(self.arguments, self.variables, read_config(self._config_files()))

    def set_batch_size(self, tokens: int | None) -> None:
        """Set both sizes of a batch from its next start on. None goes back to the user's flags."""
        self._batch_flags = ["-b", str(tokens), "-ub", str(tokens)] if tokens else []

    def leave_out_draft(self, kind: str) -> None:
        """Turn one kind of speculative decoding off, from the server's next start on."""
        others = [each for each in self.flags.kinds_of_draft() if each != kind]
        self.variables.pop("LLAMA_ARG_SPEC_TYPE", None)
        self.arguments = self.flags.without("--spec-type")
        self.add_arguments("--spec-type", ",".join(others) or "none")

    def keys(self) -> Sequence[str] | None:
        listed = self.flags.values("--api-key LLAMA_API_KEY")
        keys = [key for row in listed for key in row.split(",")]
        try:
            for path in self.flags.values("--api-key-file API_KEY_FILE"):
                keys += (line for line in Path(path).read_text().splitlines() if line[:1] != "#")
        except (OSError, UnicodeError):
            return None
        return [key for key in keys if key]

    def is_ready(self, status: int, body: bytes) -> bool:
        return status != 503

    def dialect(self, route: str) -> Dialect:
        return DIALECTS.get(route) or super().dialect(route)

    def computes(self, route: str) -> bool:
        return route in DIALECTS or bool(_ALSO_COMPUTE.fullmatch(route))

    async def model_for(self, child: ChildClient, request: GatewayRequest) -> Instance:
        return await instance_of(child, request)

    def facts(self, model: Instance) -> ServerFacts:
        return ServerFacts(context_size=model.setup.context or None)

    def own_layers(self, child: ChildClient) -> Sequence[Layer]:
        self._conversations = Conversations(child)
        return [self._conversations]

    def outlives_client(self, request: GatewayRequest) -> bool:
        """Return whether a stream names a conversation, as the web UI's do to survive a reload."""
        return bool(conversation_of(request)) and self._conversations.are_kept is not False

    async def prepare(self, child: ChildClient, request: GatewayRequest) -> None:
        if conversation_of(request):
            await self._conversations.find_out_if_kept(request)

    async def progress(self, child: ChildClient, headers: Headers) -> object:
        return await self._slots.progress(child, headers)

    def note_sent(self, request: GatewayRequest) -> None:
        self._prefills.sent[request.state.number] = request
        journal.note_sent(request)

    def note_first_event(self, request: GatewayRequest, event: Chunk) -> bool:
        return journal.note_first_event(request, event)

    async def note_reply(self, request: GatewayRequest, chunks: Sequence[Chunk]) -> None:
        if request.route in DIALECTS:
            is_large = any(chunk.is_large for chunk in chunks)
            if counts := await off_loop(is_large, journal.note_reply, request, chunks):
                check_count(request, *counts)

    async def explain_miss(
        self,
        child: ChildClient,
        earlier: GatewayRequest,
        request: GatewayRequest,
        others_came: bool,
    ) -> Facts:
        request = router.without_loading(request)
        old = (await prompt_of(child, router.without_loading(earlier), blame=False)).tokens
        new = (await prompt_of(child, request, blame=False)).tokens
        if not (old and new):
            return {}
        facts = Facts(shared=common_length(pack(old), pack(new)))
        if loss := journal.known_loss(await instance_of(child, request), others_came):
            facts["loss"] = loss
        return facts

    async def show_model(self, child: ChildClient, headers: Headers) -> None:
        await look_at_the_model(child, self.flags, headers)

    async def watch_prefills(self, child: ChildClient, headers: Headers) -> None:
        await self._prefills.look(child)

    def smallest_requests(
        self, request: GatewayRequest
    ) -> Sequence[tuple[str, Mapping[str, object]]]:
        completion = {**ONLY_READ, "prompt": "a", "n_predict": 2, "cache_prompt": False}
        return [
            (router.route_as_for(request, "/completion"), completion),
            (router.route_as_for(request, "/embedding"), {"content": "a"}),
        ]

    def retry_plan(self, child: ChildClient, request: GatewayRequest) -> RetryPlan:
        resumes = request.route in DIALECTS and request.streams
        return Resumption(child, request) if resumes else RetryPlan(request)
