"""`tool_choice: "required"` and a tool's `strict` are silently ignored.

Enforces them with llguidance, for a model with its own template. A model may reason first. With
another chat format, a constraint that upstream cannot be made to enforce gets 400.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from fixserve import ApiError, Changes, Exchange, ModuleFix, Proceed, attached, current_exchange
from fixserve.upstream import LazyModule
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.markup import end_of, markup_of
from fixserve_patches.llama_cpp.adapter.template import TEMPLATE, has_own_template
from fixserve_patches.llama_cpp.adapter.upstream import Llama, model_of
from fixserve_patches.llama_cpp.fixes.constraints.other_formats import OtherFormat
from fixserve_patches.shared.constraints.guide import Guide
from fixserve_patches.shared.constraints.plan import OutputConstraints, Planner
from fixserve_patches.shared.tool_calls.options import tool_options_of


def _edit(exchange: Exchange) -> OtherFormat | None:
    tool_options = tool_options_of(exchange.request.body)
    return OtherFormat.of(exchange) if tool_options.requires or tool_options.single else None


FIX = ModuleFix(
    __name__,
    serving=True,
    seams=(*TEMPLATE, model_of),
    requires=("llama-cpp.tool-calls",),
    reply_hooks=(_edit,),
)

_numpy: Any = LazyModule("numpy")
_llamacpp: Any = LazyModule("llguidance.llamacpp")


@dataclass
class _Guided:
    """An `error` waits here, since none gets out of a sampler's callback."""

    constraints: OutputConstraints | None = None
    guide: Guide | None = None
    error: ApiError | None = None

    def process(self, tokens: object, logits: Any) -> Any:
        try:
            mask = self.guide and self.guide.mask()
        except ApiError as error:
            self.error, mask = error, None
        if mask is None:
            return logits
        allowed = _numpy.unpackbits(
            _numpy.frombuffer(mask, "uint8"), count=len(logits), bitorder="little"
        )
        return _numpy.where(allowed, logits, -_numpy.inf)


def _guided() -> _Guided:
    return attached(exchange, "guided", _Guided) if (exchange := current_exchange()) else _Guided()


def _vocabulary(llama: Llama) -> object:
    vocab = model_of(llama).vocab
    ends = filter(partial(upstream.native.llama_vocab_is_eog, vocab), range(llama.n_vocab()))
    return _llamacpp.lltokenizer_from_vocab(vocab, eos_token=[*ends])


@FIX.before(upstream.chatting)
def _chat(llama: Llama, /) -> Changes:
    if (exchange := current_exchange()) is None:
        return None
    if not has_own_template(llama):
        return OtherFormat.of(exchange).begin(llama.chat_format)
    _guided().constraints = constraints = OutputConstraints(tool_options_of(exchange.request.body))
    return (
        {"response_format": None} if constraints.tool_options.requires else None
    )  # a call is no text


@FIX.around(upstream.completing)
def _complete(
    proceed: Proceed[Any], llama: Llama, /, prompt: list[int], grammar: object = None
) -> Iterator[object]:
    if exchange := current_exchange():
        OtherFormat.of(exchange).check_grammar(grammar)
    # For a named tool the server has a grammar of its own.
    if (guided := _guided()).constraints and grammar is None:
        vocabulary = attached(llama, "vocabulary", lambda: _vocabulary(llama))
        planner = Planner(FIX.id, vocabulary, markup_of(llama), guided.constraints)
        guided.guide = Guide(vocabulary, planner.plan(end_of(llama, prompt)))
    yield from proceed()


@FIX.before(upstream.generating)
def _generate(logits_processor: Any = None) -> Changes:
    if (guided := _guided()).guide is None:
        return None
    return {"logits_processor": [*(logits_processor or ()), guided.process]}


@FIX.after(upstream.sampling)
def _sample(result: int, /) -> None:
    if (guided := _guided()).error:
        raise guided.error
    if guided.guide:
        guided.guide.accept(result)
