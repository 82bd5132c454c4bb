"""Counts the parts of a prompt that the gateway has had read ahead of its request."""

from dataclasses import dataclass
from functools import partial

from fixserve import Chunk
from fixserve.gateway.request import GatewayRequest
from fixserve.protocol.dialect import Dialect
from fixserve.protocol.paths import Body
from fixserve_patches.llama_server.adapter.journal import note_part


@dataclass
class PartsRead:
    """The `tokens` that the parts of one prompt have computed, and the time that this took.

    The server finds them cached when the request comes, but its client has waited for them.
    """

    tokens: int = 0
    milliseconds: float = 0

    def add(self, answer: Body, request: GatewayRequest) -> None:
        """Count the server's answer to one part."""
        if timings := answer.get("timings"):
            note_part(answer, request)
            self.tokens += timings["prompt_n"]
            self.milliseconds += timings["prompt_ms"]

    def counted_in(self, chunk: Chunk) -> Chunk:
        """Return a chunk of the request's reply, in which those tokens count as computed."""
        usage = chunk.usage if self.tokens else None
        if usage is None or not usage.cached:
            return chunk
        return chunk.edited(partial(self._corrected, chunk.dialect, min(self.tokens, usage.cached)))

    def _corrected(self, dialect: Dialect, tokens: int, reply: Body) -> Body:
        reply = dialect.shifted(reply, cached=-tokens)
        timings = reply.get("timings")
        if not (timings and timings.get("prompt_n") and self.milliseconds):
            return reply
        milliseconds = (timings.get("prompt_ms") or 0) + self.milliseconds
        speed = {
            "prompt_ms": milliseconds,
            "prompt_per_token_ms": milliseconds / timings["prompt_n"],
            "prompt_per_second": 1000 * timings["prompt_n"] / milliseconds,
        }
        return {**reply, "timings": {**timings, **speed}}
