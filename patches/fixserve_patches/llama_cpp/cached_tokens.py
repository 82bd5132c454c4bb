"""Replies say how many prompt tokens came from the cache."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from fixserve import Fix, Wrap, events
from fixserve_patches.llama_cpp.exchange import current_exchange
from fixserve_patches.llama_cpp.upstream import INTERNALS, LLAMA, Wrapped, native

ID = "llama-cpp.cached-tokens"


def _decode(wrapped: Wrapped, context: Any, /, batch: Any) -> None:
    wrapped(batch)
    events.count_step()
    context.fixserve_decoded = vars(context).get("fixserve_decoded", 0) + batch.batch.n_tokens


def _generate(wrapped: Wrapped, llama: Any, /, tokens: Any, *args: Any, **kwargs: Any) -> Any:
    """Count what the model really read before its first token."""
    llama._ctx.fixserve_decoded, total = 0, len(tokens)
    with closing(wrapped(tokens, *args, **kwargs)) as steps:
        try:
            token = next(steps)
            computed = min(llama._ctx.fixserve_decoded, total)
            events.count_prompt_tokens(reused=total - computed, computed=computed)
            llama._fixserve_cached = total - computed
            usage = {"prompt_tokens": total, "completion_tokens": 0, "cached": total - computed}
            if exchange := current_exchange():
                exchange.usage = usage
            while True:
                usage["completion_tokens"] += not native.llama_vocab_is_eog(
                    llama._model.vocab, token
                )
                token = steps.send((yield token))
        except StopIteration:
            return


def _complete(wrapped: Wrapped, llama: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    llama._fixserve_cached = 0
    for reply in wrapped(*args, **kwargs):
        if "usage" in reply:
            reply["usage"]["prompt_tokens_details"] = {"cached_tokens": llama._fixserve_cached}
        yield reply


FIX = Fix(
    id=ID,
    symptom="Replies do not say how much of the prompt was cached.",
    remedy=(
        "Adds usage.prompt_tokens_details.cached_tokens, counted at llama_decode, and ends a "
        "stream with its usage when stream_options asks for that."
    ),
    wraps=(
        Wrap(f"{INTERNALS}:LlamaContext.decode", _decode, parameters=("batch",)),
        Wrap(f"{LLAMA}.generate", _generate, parameters=("tokens",)),
        Wrap(f"{LLAMA}._create_completion", _complete),
    ),
)
