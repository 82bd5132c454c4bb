"""A model that copies text from its prompt takes a pass for each token.

Drafts the next tokens from the prompt for a request that runs alone, and checks them in one pass.
It measures what that costs and saves on the running model, and drafts only while it wins.
"""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from fixserve import ModuleFix, Proceed, attached, temporarily
from fixserve_patches.mlx.adapter.core import Array, Cache, Model
from fixserve_patches.mlx.prefill import StandIn
from fixserve_patches.mlx_lm.adapter import cache_parts, generation, server, store, types, upstream
from fixserve_patches.mlx_lm.fixes.prompt_drafts.passes import ModelPasses, gives_all_logits
from fixserve_patches.shared.drafts.drafter import Drafter
from fixserve_patches.shared.drafts.policy import DraftPolicy

FIX = ModuleFix(
    __name__,
    affects=upstream.STAGED,
    # The probe finds the models that cannot read several tokens after a cache. The other mends the
    # mask of a window for that.
    requires=("mlx-lm.batch-probe", "mlx-lm.unpadded-prefill"),
    seams=generation.ROWS,
    wraps=[server.with_job],
)


class _Reply:
    """A reply that is drafted for. Upstream calls `step` in place of the model."""

    def __init__(self, model: Model, cache: Cache, policy: DraftPolicy, tokens: list[int]) -> None:
        self._model = model
        self.drafter = Drafter(ModelPasses(model, cache), policy, tokens)

    def step(self, inputs: Array, **options: Any) -> Array:
        """Return the logits after one token, as the model does."""
        logits = self.drafter.step(lambda: cast(int, inputs.item()))
        return self._model(inputs, **options) if logits is None else logits

    def settle(self) -> None:
        """Take any draft out of the cache, before anything else uses that."""
        self.drafter.settle()
        if self.drafter.accepted:
            FIX.record("repaired", "took tokens from drafts of the prompt", once=True)


@dataclass
class _Drafting:
    """Holds the `reply` that a batch or a job drafts for, and its `uid` in the batch."""

    reply: _Reply | None = None
    uid: int | None = None

    def end(self) -> None:
        """Settle the reply, and draft for it no more."""
        reply = self.reply
        self.reply = None
        if reply is not None:
            reply.settle()


def _drafting_of(owner: object) -> _Drafting:
    return attached(owner, "drafting", _Drafting)


def _policy_of(job: server.Job) -> DraftPolicy | None:
    """Return the policy of the job's model, or None if that can have no drafts."""
    state = job.model_state
    model = job.provider.model
    # Ranks would have to agree on each draft, which depends on each one's clock.
    if model is None or job.provider.is_distributed or state.needs_cold_runs:
        return None
    if state.can_draft is None:
        blank = upstream.new_cache(model)
        state.can_draft = cache_parts.can_be_read_in_parts(blank) and gives_all_logits(model, blank)
    return state.draft_policy if state.can_draft else None


@FIX.around(generation.stepping)
def _draft_for_a_lone_row(proceed: Proceed[object], generator: types.BatchGenerator, /) -> object:
    job = server.current_job()
    if job is None:  # a host's caches are its own
        return proceed()
    batch = generation.reply_batch(generator)
    drafting = _drafting_of(batch)
    if batch.uids[:1] != [drafting.uid]:
        drafting.reply = None  # its row has left, and its cache with it
    policy = _policy_of(job)
    if len(batch.uids) != 1 or generation.has_prompts(generator) or policy is None:
        drafting.end()
        return proceed()
    tokens = batch.tokens[0]
    if drafting.reply is None:
        drafting.reply = _Reply(batch.model, batch.prompt_cache, policy, tokens)
        drafting.uid = batch.uids[0]
    for token in tokens[drafting.reply.drafter.length :]:
        drafting.reply.drafter.note_token(token)
    with temporarily(batch, "model", StandIn(batch.model, partial(drafting.reply.step))):
        return proceed()


@FIX.before(generation.extracting_row)
def _settle_row(batch: types.Batch, /) -> None:
    _drafting_of(batch).end()


@FIX.after(generation.removing)
def _forget_removed_row(result: object, generator: types.BatchGenerator, /) -> None:
    batch = generation.reply_batch(generator)
    if not batch.uids:
        _drafting_of(batch).reply = None


@FIX.around(generation.generating)
def _draft_for_a_sequence(proceed: Proceed[Any], /, model: Model, **options: Any) -> object:
    job = server.current_job()
    policy = _policy_of(job) if job else None
    cache = options.get("prompt_cache")
    if job is None or policy is None or cache is None or _must_repeat_itself(job):
        return proceed()
    drafting = _drafting_of(job)

    def call(inputs: Array, **given: Any) -> Array:
        return (drafting.reply.step if drafting.reply else model)(inputs, **given)

    def steps(tokens: Generator[tuple[int, Array], None, None]) -> Iterator[object]:
        conversation = list(job.prompt)
        with closing(tokens):
            try:
                for token, logprobs in tokens:
                    conversation.append(token)
                    if drafting.reply:
                        drafting.reply.drafter.note_token(token)
                    # A draft must not carry a cache past the point where it is to be quantised.
                    elif options.get("kv_bits") is None or cache_parts.is_quantised(cache):
                        drafting.reply = _Reply(model, cache, policy, conversation)
                    yield token, logprobs
            except GeneratorExit:
                pass
        drafting.end()

    return steps(proceed(model=StandIn(model, call)))


def _must_repeat_itself(job: server.Job) -> bool:
    """Return whether a reply is sampled from a seed.

    A larger pass rounds a little differently, and which passes are larger depends on the clock.
    """
    return job.arguments.seed is not None and job.arguments.sampling.temperature > 0


@FIX.at(store.checking)
def _settle_sequence(entry: store.Entry) -> bool:
    if entry.job is not None:
        _drafting_of(entry.job).end()
    return True
