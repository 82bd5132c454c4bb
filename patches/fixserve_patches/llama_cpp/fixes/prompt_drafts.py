"""A model that copies text from its prompt takes a pass for each token.

Drafts the next tokens from the prompt, and checks them in one pass. It measures what that costs and
saves on the running model, and drafts only while it wins.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from fixserve import Changes, ModuleFix, Proceed, Scoped, attached, current_exchange
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.context_state import CONTEXT_STATE, contents_of, memory_of
from fixserve_patches.llama_cpp.adapter.memory import set_token_count
from fixserve_patches.llama_cpp.adapter.upstream import Context, Llama, context_of
from fixserve_patches.llama_cpp.state import loaded_model_of
from fixserve_patches.shared.drafts.drafter import Drafter, Passes

# The other fix trims a wrong draft off before the next pass, and repeats one that fails.
FIX = ModuleFix(
    __name__, serving=True, requires=("llama-cpp.graceful-decode",), seams=CONTEXT_STATE
)

_draft = Scoped[list[int]]()


class _ContextPasses(Passes[int]):
    """The passes over a context. Its logits stay in llama.cpp, so each is known by its row."""

    def __init__(self, llama: Llama) -> None:
        self._llama = llama
        self.evaluate: Callable[..., object] = llama.eval

    def room(self) -> int:
        return min(self._llama.n_batch, self._llama.n_ctx() - self._llama.n_tokens)

    def run(self, tokens: list[int]) -> list[int]:
        with _draft.set(tokens):
            self.evaluate(tokens=tokens)
        return list(range(len(tokens)))

    def take_back(self, count: int) -> list[int]:
        return []


@dataclass
class _Reply:
    """A reply that is drafted for. `row` has its next logits, if a draft has given them."""

    passes: _ContextPasses
    drafter: Drafter[int]
    row: int | None = None


@dataclass
class _Drafting:
    """Holds the reply that a context is writing, from its first token on."""

    reply: _Reply | None = None


def _drafting_of(context: Context) -> _Drafting:
    return attached(context, "drafting", _Drafting)


def _may_draft(llama: Llama, temperature: float) -> bool:
    exchange = current_exchange()
    if exchange is None or llama.draft_model is not None:
        return False
    # A larger pass rounds a little differently, and which passes are larger depends on the clock.
    if exchange.request.body.get("seed") is not None and temperature > 0:
        return False
    memory = memory_of(llama)
    # A draft may overwrite the oldest rows of a window that is no larger than it has to be.
    return not memory.recurrent and (not memory.window or bool(llama.context_params.swa_full))


@FIX.around(upstream.generating)
def _generate(
    proceed: Proceed[Any], llama: Llama, /, temp: float = 1
) -> Generator[int, object, None]:
    drafting = _drafting_of(context_of(llama))
    drafting.reply = None
    if not _may_draft(llama, temp):
        yield from proceed()
        return
    with closing(proceed()) as steps, suppress(StopIteration):
        token = next(steps)
        # After an image, a token's place in the cache may differ from its position.
        reply = _begin(llama) if contents_of(llama).is_reproducible else None
        drafting.reply = reply
        try:
            while True:
                inserted = yield token
                token = steps.send(inserted)
        finally:
            if reply is not None and drafting.reply is reply:
                drafting.reply = None
                _end(llama, reply)


def _begin(llama: Llama) -> _Reply:
    passes = _ContextPasses(llama)
    policy = loaded_model_of(llama).draft_policy
    return _Reply(passes, Drafter(passes, policy, upstream.held_tokens(llama)))


def _end(llama: Llama, reply: _Reply) -> None:
    if reply.row is not None:
        contents_of(llama).trim_to(llama.n_tokens)
    if reply.drafter.accepted:
        FIX.record("repaired", "took tokens from drafts of the prompt", once=True)


@FIX.around(upstream.evaluating)
def _evaluate(proceed: Proceed[None], llama: Llama, /, tokens: Sequence[int]) -> None:
    """Read one token of a reply, unless the latest pass has read it as part of a draft."""
    drafting = _drafting_of(context_of(llama))
    reply = drafting.reply
    if reply is None or len(tokens) != 1:
        drafting.reply = None  # tokens that a caller has inserted end the drafts
        return proceed()
    (token,) = tokens
    held = llama.n_tokens
    reply.passes.evaluate = proceed
    reply.row = reply.drafter.step(lambda: token)
    reply.drafter.note_token(token)
    if reply.row is None:
        return proceed()
    contents = contents_of(llama)
    set_token_count(llama, held + 1)
    contents.after_eval(llama)
    return None


@FIX.before(upstream.filling_batch)
def _ask_for_all_logits(batch: Sequence[int]) -> Changes:
    return {"logits_all": True} if list(batch) == _draft.get() else None


@FIX.before(upstream.sampling)
def _sample_from_the_row(ctx: Context) -> Changes:
    reply = _drafting_of(ctx).reply
    return None if reply is None or reply.row is None else {"idx": reply.row}
