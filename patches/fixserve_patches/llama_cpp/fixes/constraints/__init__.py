"""`tool_choice: "required"` and a tool's `strict` are silently ignored.

Enforces them with llguidance, for a model with its own template. A model may reason first. With
another chat format, a constraint that upstream cannot be made to enforce gets 400.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from fixserve import Changes, Exchange, ModuleFix, Proceed, current_exchange
from fixserve.upstream import LazyModule
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.markup import end_of
from fixserve_patches.llama_cpp.adapter.template import TEMPLATE, has_own_template
from fixserve_patches.llama_cpp.adapter.upstream import Llama, model_of
from fixserve_patches.llama_cpp.fixes.constraints.guided_reply import GuidedReply
from fixserve_patches.llama_cpp.fixes.constraints.other_formats import OtherFormat
from fixserve_patches.llama_cpp.state import (
    current_request,
    loaded_model_of,
    markup_of,
    request_state_of,
)
from fixserve_patches.shared.constraints.guide import Guide
from fixserve_patches.shared.constraints.plan import OutputConstraints, Planner
from fixserve_patches.shared.tool_calls.options import tool_options_of

_llguidance: Any = LazyModule("llguidance.llamacpp")


def _other_format_of(exchange: Exchange) -> OtherFormat:
    request = request_state_of(exchange)
    if request.other_format is None:
        request.other_format = OtherFormat(exchange.request)
    return request.other_format


def _edit(exchange: Exchange) -> OtherFormat | None:
    tool_options = tool_options_of(exchange.request.body)
    return _other_format_of(exchange) if tool_options.requires or tool_options.single else None


FIX = ModuleFix(
    __name__,
    serving=True,
    seams=(*TEMPLATE, model_of),
    requires=("llama-cpp.tool-calls",),
    reply_hooks=(_edit,),
)


def _vocabulary_of(llama: Llama) -> object:
    """Return the model's vocabulary in the form that llguidance takes."""
    model = loaded_model_of(llama)
    if model.grammar_vocabulary is None:
        vocab = model_of(llama).vocab
        ends_a_reply = partial(upstream.native.llama_vocab_is_eog, vocab)
        end_tokens = [token for token in range(llama.n_vocab()) if ends_a_reply(token)]
        model.grammar_vocabulary = _llguidance.lltokenizer_from_vocab(vocab, eos_token=end_tokens)
    return model.grammar_vocabulary


def _guided_reply() -> GuidedReply | None:
    request = current_request()
    return request.guided_reply if request else None


@FIX.before(upstream.chatting)
def _chat(llama: Llama, /) -> Changes:
    exchange = current_exchange()
    if exchange is None:
        return None
    if not has_own_template(llama):
        return _other_format_of(exchange).begin(llama.chat_format)
    tool_options = tool_options_of(exchange.request.body)
    request_state_of(exchange).guided_reply = GuidedReply(OutputConstraints(tool_options))
    if tool_options.requires:  # the reply is a call, and a `response_format` is for text
        return {"response_format": None}
    return None


@FIX.around(upstream.completing)
def _complete(
    proceed: Proceed[Any], llama: Llama, /, prompt: list[int], grammar: object = None
) -> Iterator[object]:
    request = current_request()
    if request and request.other_format:
        request.other_format.check_grammar(grammar)
    reply = _guided_reply()
    # For a named tool the server has a grammar of its own.
    if reply and reply.constraints and grammar is None:
        vocabulary = _vocabulary_of(llama)
        planner = Planner(FIX.id, vocabulary, markup_of(llama), reply.constraints)
        reply.guide = Guide(vocabulary, planner.plan(end_of(llama, prompt)))
    yield from proceed()


@FIX.before(upstream.generating)
def _generate(logits_processor: Any = None) -> Changes:
    reply = _guided_reply()
    if reply is None or reply.guide is None:
        return None
    others = logits_processor or ()
    return {"logits_processor": [*others, reply.mask_logits]}


@FIX.after(upstream.sampling)
def _sample(result: int, /) -> None:
    if reply := _guided_reply():
        reply.accept(result)
