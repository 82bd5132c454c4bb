"""SDKs join a stream's role to "assistantassistant", and find no usage or logprobs in it.

Sends the role once, marks the usage as a chunk, and gives each chunk the logprobs of its tokens.
"""

from collections.abc import Iterator
from typing import Any

from fixserve import ModuleFix, Proceed, current_exchange
from fixserve_patches.mlx_lm.adapter import server, types, upstream
from fixserve_patches.mlx_lm.adapter.state import request_state

FIX = ModuleFix(__name__)


@FIX.after(server.submitting)
def _collect_logprobs(
    result: types.Submitted, /, generation_args: types.GenerationArguments
) -> types.Submitted | None:
    """Keep each token of a stream until a chunk has carried its logprobs."""
    exchange = current_exchange()
    wants_logprobs = generation_args.logprobs or generation_args.top_logprobs > 0
    if not wants_logprobs or exchange is None or not exchange.request.streams:
        return None
    context, responses = result
    unsent = request_state(exchange).unsent_logprobs

    def collected() -> Iterator[types.Response]:
        for response in responses:
            unsent.append(response)
            yield response

    return context, collected()


@FIX.around(server.wording)
def _mend_reply(proceed: Proceed[dict[str, Any]], handler: Any, /) -> object:
    exchange = current_exchange()
    if exchange is None:
        return proceed()
    state = request_state(exchange)
    changes = _logprob_arguments(state.unsent_logprobs, handler) if state.unsent_logprobs else {}
    state.unsent_logprobs.clear()
    reply = proceed(**changes)

    choice = reply["choices"][0]
    if "delta" in choice:
        if state.has_sent_role:
            choice["delta"].pop("role", None)
        state.has_sent_role = True
    if choice.get("logprobs") and exchange.request.is_chat:
        provider = handler.response_generator.model_provider
        _add_missing_fields(choice["logprobs"]["content"], provider)
    return reply


def _logprob_arguments(responses: list[types.Response], handler: Any) -> dict[str, object]:
    """Return the arguments with which the handler lists the logprobs of these tokens."""
    logprobs = [response.logprob for response in responses]
    top_tokens = [response.top_tokens for response in responses]
    return {
        "tokens": [response.token for response in responses],
        "token_logprobs": logprobs if handler.logprobs else [],
        "top_tokens": top_tokens if handler.top_logprobs > 0 else [],
    }


def _add_missing_fields(entries: list[dict[str, Any]], provider: types.ModelProvider) -> None:
    """Give each entry of logprobs the fields that OpenAI's clients need."""
    for entry in entries:
        if not entry:
            continue
        entry.setdefault("top_logprobs", [])
        if "token" not in entry:
            entry["token"] = provider.tokenizer.decode([entry["id"]])


@FIX.after(upstream.HANDLER.function("completion_usage_response"))
def _mark_usage_as_a_chunk(result: dict[str, object], handler: Any, /) -> None:
    result["object"] = handler.object_type
