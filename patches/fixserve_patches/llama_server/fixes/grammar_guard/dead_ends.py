"""Keeps a grammar from a point where it allows no token, at which numbered builds abort."""

import re
from typing import Any

from fixserve import record, refusal
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.protocol.paths import Body, at
from fixserve_patches.llama_server.adapter.instance import instance_of
from fixserve_patches.llama_server.adapter.reader import Reader
from fixserve_patches.llama_server.fixes.grammar_guard.end_tokens import end_tokens_of
from fixserve_patches.shared.grammar.bounds import GrammarError
from fixserve_patches.shared.tool_calls.options import tool_options_of

MAX_NAMED_TOKENS = 256

# With this bias a token loses to any other, but wins where the grammar allows no other.
_LAST_RESORT = -30_000
_BY_ID = re.compile(r"!?<\[([0-9]{1,9})\]>")


def without_bans(fix_id: str, body: Body) -> Body:
    """Return a request in which no token that its grammar may need is banned outright."""
    wants_json = at(body, ("response_format", "type")) not in (None, "text")
    has_schema = wants_json or body.get("json_schema") is not None
    if not (has_schema or body.get("grammar") or tool_options_of(body).tools):
        return body
    if body.get("ignore_eos"):
        message = "ignore_eos cannot go with a grammar, a schema or tools. Leave it out."
        raise refusal(fix_id, "ignore_eos", message)
    if body.get("grammar") and body.get("grammar_lazy"):
        message = "This build aborts if a lazy grammar does not fit its trigger. Use a later one."
        raise refusal(fix_id, "grammar_lazy", message, code="invalid_grammar")
    biases = body.get("logit_bias")
    if isinstance(biases, dict):
        finite: Any = {token: _finite(bias) for token, bias in biases.items()}
    elif isinstance(biases, list):
        finite = [_finite_pair(pair) for pair in biases]
    else:
        return body
    return body if finite == biases else {**body, "logit_bias": finite}


def _finite_pair(pair: Any) -> Any:
    if not (isinstance(pair, list) and len(pair) == 2):
        return pair
    token, bias = pair
    return [token, _finite(bias)]


def _finite(bias: Any) -> Any:
    is_ban = bias is False or (isinstance(bias, (int, float)) and bias < _LAST_RESORT)
    return _LAST_RESORT if is_ban else bias


async def check_named_tokens(
    child: ChildClient, request: GatewayRequest, names: set[str], fix_id: str
) -> None:
    """Raise GrammarError if a grammar names a token that does not exist, or cannot be allowed."""
    if not names:
        return
    if len(names) > MAX_NAMED_TOKENS:
        raise GrammarError(f"it names over {MAX_NAMED_TOKENS} tokens; quote their text")
    reader = Reader(child, request, blame=False)
    instance = await instance_of(child, request)
    props = await instance.look(child, "/props", request.headers)
    end = at(props, ("eos_token",))
    model_path = at(props, ("model_path",))
    ends: set[int] | None = None
    for name in sorted(names):
        if by_id := _BY_ID.fullmatch(name):
            tokens = [int(by_id[1])]
        else:
            tokens = await reader.tokenize(name.removeprefix("!"), whole=False)
        if len(tokens) > 1:
            raise GrammarError(f"{name[:40]} is not one token of this model; quote it")
        if name.startswith("!"):
            continue
        text = (await reader.ask("/detokenize", {"tokens": tokens})).get("content")
        is_unusable = not text or text == end or "\ufffd" in text or text.startswith("\0")
        if not is_unusable and tokens and isinstance(model_path, str):
            if ends is None:
                ends = await end_tokens_of(child, instance, model_path)
            is_unusable = tokens[0] in ends
        if is_unusable and reader.is_reliable:
            raise GrammarError(f"{name[:40]} ends the reply, or is no whole text; leave it out")
    if ends == set():
        record(fix_id, "warned", "could not learn which tokens end a reply")
