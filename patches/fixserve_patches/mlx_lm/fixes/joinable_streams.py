"""SDKs join a stream's role to "assistantassistant", and find no usage or logprobs in it.

Sends the role once, marks the usage as a chunk, and gives each chunk the logprobs of its tokens.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fixserve import Exchange, ModuleFix, Proceed, attached, current_exchange
from fixserve_patches.mlx_lm.adapter import server, types, upstream

FIX = ModuleFix(__name__)


@dataclass
class _Stream:
    """`unsent` are the tokens whose logprobs the client still lacks."""

    has_role: bool = False
    unsent: list[types.Response] = field(default_factory=list)


def _stream_of(exchange: Exchange) -> _Stream:
    return attached(exchange, "stream", _Stream)


@FIX.after(server.submitting)
def _submit(result: types.Submitted, /, generation_args: types.GenerationArguments) -> object:
    def noting(unsent: list[types.Response]) -> Iterator[types.Response]:
        for response in result[1]:
            unsent.append(response)
            yield response

    wants_logprobs = generation_args.logprobs or generation_args.top_logprobs > 0
    if wants_logprobs and (exchange := current_exchange()) and exchange.request.streams:
        return result[0], noting(_stream_of(exchange).unsent)
    return None


@FIX.around(server.wording)
def _word(proceed: Proceed[dict[str, Any]], handler: Any, /, **given: object) -> object:
    if (exchange := current_exchange()) is None:
        return proceed()
    stream = _stream_of(exchange)
    reply = proceed(**_logprobs_of(stream.unsent, handler)) if stream.unsent else proceed()
    choice = reply["choices"][0]
    if "delta" in choice:
        if stream.has_role:
            choice["delta"].pop("role", None)
        stream.has_role = True
    if choice.get("logprobs") and exchange.request.is_chat:
        _complete(choice["logprobs"]["content"], handler.response_generator.model_provider)
    return reply


def _logprobs_of(unsent: list[types.Response], handler: Any) -> dict[str, object]:
    responses, unsent[:] = unsent[:], []
    return {
        "tokens": [response.token for response in responses],
        "token_logprobs": [response.logprob for response in responses if handler.logprobs],
        "top_tokens": [response.top_tokens for response in responses if handler.top_logprobs > 0],
    }


def _complete(entries: list[dict[str, Any]], provider: types.ModelProvider) -> None:
    """With the fields that OpenAI's clients need."""
    for entry in filter(None, entries):
        entry.setdefault("top_logprobs", [])
        if "token" not in entry:
            entry["token"] = provider.tokenizer.decode([entry["id"]])


@FIX.after(upstream.HANDLER.function("completion_usage_response"))
def _usage(result: dict[str, object], handler: Any, /) -> None:
    result["object"] = handler.object_type
