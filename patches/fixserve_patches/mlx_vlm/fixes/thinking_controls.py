"""Most switches for thinking and all of `chat_template_kwargs` are ignored.

Sets the variables that the template has for a switch and an effort, and closes a thought at its
budget. Counts the tokens of the reasoning.
"""

import re
from copy import copy
from dataclasses import replace
from typing import Any

from fixserve import Exchange, ModuleFix, Proceed, current_exchange
from fixserve.protocol.paths import Body
from fixserve_patches.mlx.adapter.core import Array, as_list
from fixserve_patches.mlx.markup import PROMPT_END, PROMPT_END_CHARACTERS, markup_of, template_of
from fixserve_patches.mlx.thinking import closer_for, controls_of, text_of_token
from fixserve_patches.mlx_vlm.adapter import server, upstream
from fixserve_patches.mlx_vlm.state import generation_state, request_state
from fixserve_patches.shared.thinking.closing import ThoughtCloser
from fixserve_patches.shared.thinking.counting import reasoning_counter, report_reasoning_tokens
from fixserve_patches.shared.thinking.options import AS_THE_TEMPLATE_DOES, thinking_options_of
from fixserve_patches.shared.tool_calls.reply_parts import ReplyParts

FIX = ModuleFix(
    __name__, serving=True, affects=upstream.STAGED, reply_hooks=(report_reasoning_tokens,)
)

# These are arguments of the calls that render a template, and so not a client's to set.
_RESERVED = {
    *("processor", "messages", "conversation", "tools", "tokenize", "add_generation_prompt"),
    *("chat_template", "continue_final_message", "padding", "truncation", "max_length"),
}


def _chat_exchange() -> Exchange | None:
    """Return the current exchange, unless it is on the server's own route for another API."""
    exchange = current_exchange()
    return exchange if exchange and exchange.request.path.endswith("/chat/completions") else None


def _own_variables(body: Body, processor: object) -> Body:
    """Return those of a request's variables that the template names."""
    given = body.get("chat_template_kwargs")
    if not isinstance(given, dict):
        return {}
    source, _ = template_of(upstream.tokenizer_of(processor), processor)
    names = set(re.findall(r"\w+", source)) - _RESERVED
    return {name: value for name, value in given.items() if name in names}


@FIX.after(server.reading_settings)
def _choose_variables(result: Any, /, processor: object = None) -> None:
    exchange = _chat_exchange()
    if exchange is None or processor is None:
        return
    body = exchange.request.body
    state = request_state(exchange)
    state.template_variables = _own_variables(body, processor)
    options = thinking_options_of(body)
    follows_the_template = options.is_on is None and body.get(AS_THE_TEMPLATE_DOES)
    if not (options or follows_the_template):
        return
    controls = controls_of(upstream.tokenizer_of(processor), processor)
    if follows_the_template and controls.is_on_by_default:
        options = replace(options, is_on=True)
    with server.noting_errors(exchange):
        thinking = controls.apply(options, state.template_variables)
    state.template_variables = thinking.variables
    state.thinking_budget = thinking.budget
    result.reasoning_effort = None  # the server would pass it on as it came
    if options.is_on is not None:
        result.enable_thinking = options.is_on
    if thinking.budget is not None and "thinking_budget" not in body:
        result.thinking_budget = None  # that of the command line


@FIX.around(upstream.PROMPTS.function("get_chat_template", "processor messages"))
def _render(proceed: Proceed[object], /, processor: object) -> object:
    exchange = _chat_exchange()
    if exchange is None:
        return proceed()
    state = request_state(exchange)
    prompt = proceed(**state.template_variables)
    if state.thinking_budget != 0 or not isinstance(prompt, str):
        return prompt
    # The server lets nothing choose a reply's first token, so an open thought is closed here.
    tokenizer = upstream.tokenizer_of(processor)
    markup = markup_of(tokenizer, processor)
    parts = ReplyParts.of(FIX.id, markup, prompt[-PROMPT_END_CHARACTERS:], exchange.request.body)
    return f"{prompt}{parts.closing}\n\n" if parts.starts_in_a_thought else prompt


class _Criteria:
    """Takes the place of the server's own budget, which knows only one pair of tags and no loop."""

    def __init__(self, closer: ThoughtCloser) -> None:
        self._closer = closer
        self.tokens: list[int] = []
        self.forced: int | None = None

    def __copy__(self) -> "_Criteria":
        """Return one for another attempt, or for a draft that may be rejected."""
        other = _Criteria(copy(self._closer))
        other.tokens = list(self.tokens)
        other.forced = self.forced
        return other

    def __call__(self, token: int) -> None:
        self.tokens.append(token)
        self.forced = self._closer.next_token(len(self.tokens), lambda: self.tokens)

    def pop_forced_token_id(self) -> int | None:
        forced = self.forced
        self.forced = None
        return forced


@FIX.after(server.making_budget)
def _add_closer(result: object, owner: Any, /, input_ids: Array) -> object:
    exchange = _chat_exchange()
    if exchange is None or input_ids is None:
        return None
    tokenizer = owner.tokenizer
    prompt_end = tokenizer.decode(as_list(input_ids.reshape(-1)[-PROMPT_END:]))
    markup = markup_of(tokenizer, owner.processor)
    parts = ReplyParts.of(FIX.id, markup, prompt_end, exchange.request.body)
    reasoning_counter(exchange).begin(parts)
    if result is not None:  # the request or a flag has set the server's own budget
        return None
    state = request_state(exchange)
    closer = closer_for(tokenizer, parts, state.thinking_budget, state.loop_fix)
    return _Criteria(closer) if closer else None


@FIX.before(server.submitting, versions=upstream.ONE_BATCH)
def _do_without_draft(args: object = None) -> None:
    """Note a budget, which these releases' drafts would pass over."""
    exchange = _chat_exchange()
    if exchange and args and request_state(exchange).thinking_budget:
        generation_state(args).has_thinking_budget = True


@FIX.after(server.submitting)
def _count_reasoning(result: tuple[object, Any], owner: Any, /) -> object:
    exchange = _chat_exchange()
    if exchange is None or not reasoning_counter(exchange).is_counting:
        return None
    counter = reasoning_counter(exchange)
    context, items = result

    def advance() -> object:
        item = next(items)
        if counter.is_counting and server.has_a_token(item):
            counter.add(text_of_token(owner.tokenizer, item.token))
        return item

    return context, server.ReplyItems(items, advance)
