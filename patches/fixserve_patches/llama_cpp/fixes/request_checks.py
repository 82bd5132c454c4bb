"""Ordinary parameters get 500 or are ignored, and so does bad input.

Accepts the spellings that clients use, such as repetition_penalty, null and -1. Anything else that
would crash or be misread gets 400 with the parameter and its range.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from fixserve import Changes, ModuleFix, Proceed, refusal, temporarily
from fixserve.protocol.paths import at
from fixserve.serving.pipeline import Request, ServerFacts, current_exchange
from fixserve_patches.gateway.choices import check_one_choice
from fixserve_patches.llama_cpp.adapter import http, upstream
from fixserve_patches.llama_cpp.adapter.upstream import Llama
from fixserve_patches.shared.checks import REQUEST_CHECKS
from fixserve_patches.shared.checks.fields import Fields, is_number
from fixserve_patches.shared.checks.tolerance import as_pydantic_reads, tolerant

FIX = ModuleFix(__name__, serving=True, seams=(upstream.keeps_all_logits, *http.FACTS))
_WINDOWS = ("repetition_context_size", "presence_context_size", "frequency_context_size")
_LOWEST_BIAS = -1e9
# The server itself ignores these.
_UNREAD = {
    *_WINDOWS,
    "chat_template_kwargs",
    "max_completion_tokens",
    "repeat_last_n",
    "repetition_penalty",
    "stream_options",
    "xtc_probability",
    "xtc_threshold",
}
# The server has a meaning for these beyond the usual range, or refuses them itself.
_ITS_OWN = ("temperature", "seed", "repeat_penalty", "logprobs", "top_logprobs", "tools")


def check_request(request: Request, facts: ServerFacts) -> dict[str, Any]:
    """Run the shared checks, between translations from this server's dialect and back to it."""
    body = dict(request.body)
    limit = body.get("max_tokens", 1)
    if limit is None or (is_number(limit) and limit <= 0):
        body["max_tokens"] = -1  # here all mean "no limit"
    if request.is_chat:
        body.setdefault("messages", [])
    else:
        body.setdefault("prompt", "")
    # This server can key its biases by text, which the shared checks would refuse.
    biases_by_text = None
    if body.get("logit_bias_type") == "tokens":
        biases_by_text = body.pop("logit_bias", None)
    for check in REQUEST_CHECKS:
        body = check(request.with_body(body), facts)
    fields = Fields(body)
    if biases_by_text is not None:
        fields.body["logit_bias"] = biases_by_text
    elif biases := fields.get("logit_bias"):
        fields.body["logit_bias"] = {key: max(bias, _LOWEST_BIAS) for key, bias in biases.items()}
    check_one_choice(body)
    if fields.typed("grammar", str, "a GBNF grammar") == "":
        fields.drop("grammar")
    fields.integer("min_tokens", 0)
    _check_tool_choice(fields)
    if isinstance(fields.get("tools"), list):
        fields.body["tools"] = [_with_parameters(tool) for tool in fields.body["tools"]]
    _use_own_names(fields, request.is_chat)
    _use_one_window(fields, request, facts)
    return fields.body


def _check_tool_choice(fields: Fields) -> None:
    def name_in(tool: Any) -> Any:
        function = tool.get("function") if isinstance(tool, dict) else None
        return function.get("name") if isinstance(function, dict) else None

    tools = fields.get("tools")
    chosen = name_in(fields.get("tool_choice"))
    if chosen and isinstance(tools, list) and chosen not in map(name_in, tools):
        fields.refuse("tool_choice", "one of the request's tools")


def _with_parameters(tool: Any) -> Any:
    """Give a tool the schema that the API lets it leave out, and that the server insists on."""
    function = at(tool, ("function",))
    if not isinstance(function, dict) or function.get("parameters") is not None:
        return tool
    return {**tool, "function": {**function, "parameters": {"type": "object", "properties": {}}}}


def _use_own_names(fields: Fields, is_chat: bool) -> None:
    """Spell the checked parameters as this server does."""
    body = fields.body
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    if "repetition_penalty" in body:
        body["repeat_penalty"] = body.pop("repetition_penalty") or 1.0
    if is_chat:
        body["messages"] = [
            message | {"content": _as_text(message.get("content"))} for message in body["messages"]
        ]
        if body.get("logprobs") is True and body.get("top_logprobs") is None:
            body["top_logprobs"] = 0  # without a count the server gives none
    elif "logprobs" in body:
        count = body.pop("top_logprobs", 0)
        if body.pop("logprobs"):
            body["logprobs"] = count


def _as_text(content: Any) -> Any:
    """Join a list of parts that are all text, as most templates cannot read such a list."""
    if isinstance(content, list) and all(part["type"] == "text" for part in content):
        return "".join(part["text"] for part in content)
    return "" if content is None else content


def _use_one_window(fields: Fields, request: Request, facts: ServerFacts) -> None:
    """Give all penalties the widest of their windows, since llama.cpp has only one."""
    windows = set()
    for name in _WINDOWS:
        if name in fields.body:
            windows.add(fields.body.pop(name))
    # In those fields 0 stands for the whole context, and in `repeat_last_n` it is -1 that does.
    widest = -1 if 0 in windows else max(windows, default=facts.penalty_window)
    if request.body.get("repeat_last_n") == 0:
        fields.body["repeat_last_n"] = 0
    elif widest is not None:
        fields.body["repeat_last_n"] = widest


@FIX.around(upstream.making_sampler)
def _init_sampler(proceed: Proceed[object], llama: Llama, /) -> object:
    exchange = current_exchange()
    window = exchange.request.body.get("repeat_last_n") if exchange else None
    if window is None:
        return proceed()
    tokens = llama.n_ctx() if window < 0 else min(window, llama.n_ctx())
    with temporarily(llama, "last_n_tokens_size", tokens):
        return proceed()


class _Processors(list[Any]):
    """A list of logits processors that survives upstream's adding of a bias."""

    def extend(self, more: Any) -> Any:
        """Return the longer list, as upstream keeps what this returns in place of the list."""
        return [*self, *more]


@FIX.before(upstream.completing)
def _complete(llama: Llama, /, logprobs: object = None, logits_processor: Any = None) -> Changes:
    if logprobs is not None and current_exchange() and not upstream.keeps_all_logits(llama):
        message = "logprobs needs a server that was started with --logits_all true."
        raise refusal(FIX.id, "logprobs", message)
    return None if logits_processor is None else {"logits_processor": _Processors(logits_processor)}


@FIX.around(upstream.completing)
def _cut_at_the_first_stop(
    proceed: Proceed[Any], /, stop: object = None, stream: bool = False, echo: bool = False
) -> Iterator[object]:
    """Of several stop strings in one token, a whole reply ends at the one that is listed first."""
    stops = stop if isinstance(stop, list) and not (stream or echo) else ()
    with closing(proceed()) as replies:
        for reply in replies:
            choice = reply["choices"][0]
            if starts := [choice["text"].index(each) for each in stops if each in choice["text"]]:
                choice["text"] = choice["text"][: min(starts)]
            yield reply


@FIX.before(upstream.generating)
def _generate(tokens: Sequence[int]) -> None:
    if not len(tokens) and current_exchange():
        raise refusal(FIX.id, "prompt", "prompt must hold at least one token, and is empty.")


FIX.request_hooks.append(as_pydantic_reads)
FIX.request_hooks.append(tolerant(check_request, unread=_UNREAD, its_own=_ITS_OWN))
