"""No request can turn thinking off, or set its effort, its budget or a variable of the template.

Sets the variables that the template has for them, and closes a thought at its budget. Counts the
tokens of the reasoning.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from fixserve import ModuleFix, Proceed, current_exchange
from fixserve.protocol.paths import Body, without
from fixserve_patches.llama_cpp.adapter import template, upstream
from fixserve_patches.llama_cpp.adapter.markup import end_of, source_of, text_of
from fixserve_patches.llama_cpp.adapter.upstream import Llama, model_of
from fixserve_patches.llama_cpp.state import (
    RunningReply,
    current_request,
    loaded_model_of,
    request_state_of,
)
from fixserve_patches.shared.thinking.closing import ThoughtCloser
from fixserve_patches.shared.thinking.controls import QUESTION, ThinkingControls, learn_controls
from fixserve_patches.shared.thinking.counting import reasoning_counter, report_reasoning_tokens
from fixserve_patches.shared.thinking.options import thinking_options_of
from fixserve_patches.shared.tool_calls.reply_parts import ReplyParts

FIX = ModuleFix(
    __name__,
    serving=True,
    seams=(*template.TEMPLATE, model_of),
    requires=("llama-cpp.tool-calls",),
    reply_hooks=(report_reasoning_tokens,),
)

# The server gives these to the template itself.
_RESERVED = ("messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now")


def _controls_of(llama: Llama) -> ThinkingControls:
    model = loaded_model_of(llama)
    if model.thinking_controls is None:
        render_with = partial(template.render, llama, QUESTION, None)
        model.thinking_controls = learn_controls(render_with, source_of(llama))
    return model.thinking_controls


@FIX.before(upstream.chatting)
def _choose_variables(llama: Llama, /) -> None:
    exchange = current_exchange()
    if exchange is None or not template.has_own_template(llama):
        return
    body = exchange.request.body
    request = request_state_of(exchange)
    given = body.get("chat_template_kwargs")
    variables: Body = without(given, *_RESERVED) if isinstance(given, dict) else {}
    if options := thinking_options_of(body):
        variables, request.thinking_budget = _controls_of(llama).apply(options, variables)
    request.template_variables = variables


@FIX.around(template.formatting)
def _render(proceed: Proceed[object], formatter: object, /) -> object:
    request = current_request()
    variables = template.trial_variables.get()
    if variables is None and request is not None:
        variables = request.template_variables
    if not variables:
        return proceed()
    with template.with_variables(formatter, variables):
        return proceed()


@FIX.around(upstream.completing)
def _follow_reply(
    proceed: Proceed[Any], llama: Llama, /, prompt: list[int], grammar: object = None
) -> Iterator[object]:
    exchange = current_exchange()
    request = request_state_of(exchange) if exchange else None
    # A grammar of the server's leaves no room for a thought.
    if exchange and request and request.markup and grammar is None:
        body = exchange.request.body
        parts = ReplyParts.of(FIX.id, request.markup, end_of(llama, prompt), body)
        reasoning_counter(exchange).begin(parts)
        if parts.thought_tags:
            closing = _tokens_of(llama, parts.closing)
            decode = partial(text_of, llama)
            budget = request.thinking_budget
            request.reply = RunningReply(
                ThoughtCloser(parts, closing, decode, budget, request.loop_fix)
            )
    yield from proceed()


def _tokens_of(llama: Llama, text: str) -> list[int]:
    return model_of(llama).tokenize(text.encode(), False, True)


@FIX.after(upstream.sampling)
def _choose_token(result: int, /) -> int | None:
    """Replace the sampled token. A logits processor would copy all logits for every token."""
    exchange = current_exchange()
    reply = request_state_of(exchange).reply if exchange else None
    if exchange is None or reply is None:
        return None
    forced = reply.closer.next_token(len(reply.tokens), lambda: reply.tokens)
    reply.tokens.append(result if forced is None else forced)
    counter = reasoning_counter(exchange)
    if counter.is_counting:
        counter.add(reply.closer.decode(reply.tokens[-1:]))
    return forced
