"""The server under examination: how to reach it, and which one it is."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fixserve import FixserveError
from fixserve.journal.remote import base_url
from fixserve_compat.harness.live import LiveServer, Reply
from fixserve_compat.workloads.chats import Messages

# A large model on a slow machine may take minutes over a prompt.
_TIMEOUT_SECONDS = 600
_LOADING_SECONDS = 60
_REMEDIES: dict[int | None, str] = {
    401: "Pass its key with --api-key.",
    403: "Pass its key with --api-key.",
    503: "Wait until it has loaded its model, or see its log.",
}


@dataclass
class Asked(Reply):
    """A reply, with the request that got it."""

    request: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0


class ServerProbe:
    """Asks a running server. `kind` is the name of one of fixserve's servers, or None."""

    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        self.server = LiveServer.at(base_url(url), _TIMEOUT_SECONDS)
        self.chance = random.Random()
        if api_key:
            self.server.headers["Authorization"] = f"Bearer {api_key}"
        self._wait_while_loading()
        models = self.server.get("/v1/models")
        if models.status is None:
            raise FixserveError(
                f"Cannot reach {self.server.url}: {models.broken}. Check the address."
            )
        health = self._object("/health")
        self.kind = self._kind(health, models)
        self.patched = "fixserve" in self._object("/fixserve/status")
        listed = models.events[0].get("data") if isinstance(models.events[0], dict) else None
        loaded = "default_model" if self.kind == "mlx-lm" else health.get("loaded_model")
        self.model = model or loaded or (listed[0].get("id") if listed else None)
        reply = self.ask(self.fresh("Hello"), max_tokens=1)
        if not reply.ok:
            remedy = _REMEDIES.get(reply.status, "Name a model with --model.")
            raise FixserveError(
                f"{self.server.url} does not answer a plain chat: {reply}. {remedy}"
            )
        self.software = str(reply.events[0].get("system_fingerprint") or reply.software)

    def _wait_while_loading(self) -> None:
        deadline = time.monotonic() + _LOADING_SECONDS
        while time.monotonic() < deadline:
            health = self.server.get("/health")
            if health.status != 503 and "'preload_in_progress': True" not in str(health.events):
                return
            time.sleep(0.2)

    def _object(self, path: str) -> dict[str, Any]:
        reply = self.server.get(path)
        return reply.events[0] if reply.status == 200 and isinstance(reply.events[0], dict) else {}

    def _kind(self, health: dict[str, Any], models: Reply) -> str | None:
        if "loaded_model" in health:
            return "mlx-vlm"
        if "llama.cpp" in self._object("/openapi.json").get("info", {}).get("title", ""):
            return "llama-cpp"
        names = {"llama.cpp": "llama-server", "BaseHTTP": "mlx-lm"}
        return names.get(models.software.partition("/")[0])

    def nonce(self) -> str:
        return f"{self.chance.getrandbits(20):05x}"

    def fresh(self, text: str) -> Messages:
        """Return a chat that the server has in no cache."""
        return [
            {"role": "system", "content": f"{self.nonce()} is the ticket."},
            {"role": "user", "content": text},
        ]

    def ask(
        self, messages: Messages, on_event: Callable[[], object] | None = None, **settings: Any
    ) -> Asked:
        """Send a short, greedy chat, unless `settings` say otherwise."""
        body = {"messages": messages, "max_tokens": 5, "temperature": 0, **settings}
        if self.kind == "llama-server" and not settings.keys() & {"response_format", "tools"}:
            # On a hybrid model, a prompt that has ended at once aborts 9222 when sent again.
            body |= {"ignore_eos": True, "max_tokens": max(body["max_tokens"], 2)}
        if self.model:
            body = {"model": self.model} | body
        began = time.monotonic()
        reply = self.server.post("/v1/chat/completions", body, on_event)
        return Asked(**vars(reply), request=body, seconds=time.monotonic() - began)
