"""With a projector, builds up to 9222 read a prompt as a C string, so it ends at its first NUL."""

import re
from collections.abc import AsyncIterator
from typing import Any

from fixserve import Chunk, record
from fixserve.gateway.backend import Layer
from fixserve.gateway.bodies import mentions, off_loop, whole_body, with_whole_body
from fixserve.gateway.outline import PROMPT_FIELDS
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol.paths import Body
from fixserve_patches.llama_server.adapter.instance import Instance

# A grammar, a stop string or the reply's schema may mean a NUL, and the server reads those whole.
_OF_THE_PROMPT = (*PROMPT_FIELDS, "query", "texts", "chat_template_kwargs")
# These hand back what they were given, and the model reads none of it.
_ONLY_CONVERT = ("/tokenize", "/detokenize", "/apply-template")
_NUL_IN_A_BODY = re.compile(rb"\\u0000")
_ESCAPED_NUL = re.compile(r"(?<!\\)((?:\\\\)*)\\u0000")
_REPLACEMENT = "\ufffd"


def _without_nul(value: Any, name: str = "") -> Any:
    """Return a part of a prompt with U+FFFD for each NUL. `name` is the key that it has."""
    if isinstance(value, list):
        return [_without_nul(item) for item in value]
    if isinstance(value, dict):
        return {_without_nul(key): _without_nul(item, key) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    if name == "arguments":  # JSON in a string, which the server parses for the template
        value = _ESCAPED_NUL.sub(rf"\1{_REPLACEMENT}", value)
    return value.replace("\0", _REPLACEMENT)


def _with_clean_descriptions(value: Any) -> Any:
    """Clean a tool's descriptions, which some templates print. The rest of it makes a grammar."""
    if isinstance(value, list):
        return [_with_clean_descriptions(item) for item in value]
    if not isinstance(value, dict):
        return value
    cleaned = {key: _with_clean_descriptions(item) for key, item in value.items()}
    if isinstance(value.get("description"), str):
        cleaned["description"] = _without_nul(value["description"])
    return cleaned


def _cleaned(body: Body) -> Body:
    changes = {name: _without_nul(body[name]) for name in _OF_THE_PROMPT if name in body}
    if "tools" in body:
        changes["tools"] = _with_clean_descriptions(body["tools"])
    return {**body, **changes}


class NulCharacters(Layer):
    """Puts U+FFFD in place of each NUL of a prompt."""

    def applies_to_model(self, model: Instance) -> bool:
        return model.setup.takes_media

    def applies_to(self, request: GatewayRequest) -> bool:
        return not request.route.endswith(_ONLY_CONVERT) and mentions(request, _NUL_IN_A_BODY)

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        given = await whole_body(request)
        body = await off_loop(bool(request.bulk), _cleaned, given)
        if body != given:
            record(self.fix_id, "repaired", "put U+FFFD in place of a NUL")
            request = await with_whole_body(request, body)
        async for chunk in call_next(request):
            yield chunk
