"""Identifies the prompts of a request that has several, or whose tokens the server hides."""

import hashlib
import json

from fixserve.gateway.request import GatewayRequest
from fixserve_patches.llama_server.adapter.prompts import prompts_of
from fixserve_patches.llama_server.adapter.reader import Reader
from fixserve_patches.shared.checkpoints.tokens import pack

_PROMPT_FIELDS = ("prompt", "input_prefix", "input_suffix", "input_extra", "messages", "tools")


async def prompts_in(request: GatewayRequest, reader: Reader) -> list[bytes]:
    """Return each prompt's packed tokens, or else a digest that an equal request shares."""
    given = request.body.get("prompt")
    if not (isinstance(given, list) and prompts_of(request.body) == len(given)):
        return [_digest([request.route, *map(request.body.get, _PROMPT_FIELDS)])]
    prompts = []
    for prompt in given:
        tokens = await reader.tokenize(prompt, whole=True)
        prompts.append(pack(tokens) if tokens else _digest(prompt))
    return prompts


def _digest(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()
