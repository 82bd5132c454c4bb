"""Says how the gateway runs llama-cpp-python's server."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from fixserve.gateway.backend import Backend
from fixserve.gateway.launcher import LOOPBACK, Address, port_number
from fixserve.gateway.request import GatewayRequest
from fixserve.host.interpreter import ask

_NAMES = ("host", "port", "ssl_certfile", "ssl_keyfile", "api_key")
# The server's threads take turns at the model. With a heap for each, glibc would keep the memory
# of the largest request once for every thread that has served it.
_ONE_HEAP = {"MALLOC_ARENA_MAX": "1"}
# In the server's Python, which has PyYAML. A file that does not load is for the server to report.
_READ_CONFIG = """
try:
    with open(sys.argv[1], "rb") as file:
        is_yaml = sys.argv[1].endswith((".yaml", ".yml"))
        config = __import__("yaml").safe_load(file) if is_yaml else json.load(file)
    answer = {name: config[name] for name in sys.argv[2:] if name in config}
except Exception:
    answer = {}
"""


class LlamaCpp(Backend):
    default_host = "localhost"
    default_port = 8000
    compute_error = re.compile(rb"llama_decode returned -[2-9]")

    @cached_property
    def _given(self) -> dict[str, Any]:
        """A config file takes the place of all flags."""
        given: dict[str, Any] = self.options(*_NAMES, "config_file")
        if config := self.variables.get("CONFIG_FILE", given.get("config_file")):
            given = ask(self.program[0], _READ_CONFIG, config, *_NAMES)
        return {k.lower(): v for k, v in self.variables.items() if k.lower() in _NAMES} | given

    def keys(self) -> Sequence[str]:
        return [] if (key := self._given.get("api_key")) is None else [str(key)]

    def computes(self, route: str) -> bool:
        return super().computes(route) or route.startswith("/extras/")

    def smallest_requests(
        self, request: GatewayRequest
    ) -> Sequence[tuple[str, Mapping[str, object]]]:
        if request.route.endswith("/embeddings"):
            return [(request.route, {"input": "a"})]
        return [("/v1/completions", {"prompt": "a", "max_tokens": 1})]

    def address(self) -> Address:
        """Return where the server listens. HOST and PORT beat everything else."""
        given = self._given
        host = self.variables.get("HOST", given.get("host", self.default_host))
        port = port_number(self.variables.get("PORT", given.get("port", self.default_port)))
        certificate = given.get("ssl_certfile")
        key = given.get("ssl_keyfile")
        return Address([host], port, (certificate, key) if certificate else None)

    def command(self, port: int) -> tuple[list[str], dict[str, str]]:
        private = {"HOST": LOOPBACK, "PORT": str(port)}
        return [*self.program, *self.arguments], _ONE_HEAP | self.variables | private
