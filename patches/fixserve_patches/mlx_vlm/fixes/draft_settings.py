"""With a draft model, penalties, logit_bias and grammars are ignored, and each logprob is 0.

Serves a request that has any of these without the draft. Before 0.7.12 a request would also get
the sampling settings of a running batch, so one with other settings waits for that batch to end.
"""

from typing import Any

from fixserve import Changes, ModuleFix, Scoped, refusal
from fixserve_patches.mlx_vlm.adapter import generation, server, types, upstream
from fixserve_patches.mlx_vlm.adapter.row_sampler import sampling_of
from fixserve_patches.mlx_vlm.state import generation_state, model_state

FIX = ModuleFix(__name__, affects=upstream.STAGED, serving=True, seams=(server.REQUESTS,))

# The server makes a batch's sampler, from its first request, just before it makes the batch.
_next_batch_is_undrafted = Scoped[bool]()


def _ignored_by_drafts(args: Any) -> str | None:
    """Return the first of a request's parameters that would not apply to drafted tokens."""
    if generation_state(args).grammar_plan:
        return "tools"
    if generation_state(args).has_thinking_budget:
        return "thinking"
    if args.repetition_penalty not in (None, 0, 1):
        return "repetition_penalty"
    others = ("logit_bias", "presence_penalty", "frequency_penalty", "logprobs")
    return next((name for name in others if getattr(args, name, None)), None)


@FIX.before(server.submitting)
def _refuse_unservable(
    owner: types.ResponseGenerator, /, args: object = None, session: object = None
) -> None:
    """Refuse what can be served neither with the draft nor without it."""
    owner.wait_until_ready()
    if owner.draft_model is None or args is None:
        return
    name = _ignored_by_drafts(args)
    if name is None:
        return
    # A reply that was paused goes on in a batch that is made without its request.
    if session is not None or upstream.drafts_outside_batches(owner):
        message = (
            f"The draft model would ignore what {name} asks for. "
            "Leave that out, or start the server without --draft-model."
        )
        raise refusal(FIX.id, name, message)


@FIX.before(server.making_sampler)
def _note_first_request(owner: types.ResponseGenerator, /, args: object) -> None:
    has_draft = owner.draft_model is not None
    _next_batch_is_undrafted.put(has_draft and _ignored_by_drafts(args) is not None)


@FIX.before(generation.making_generator)
def _leave_out_draft() -> Changes:
    if not _next_batch_is_undrafted.get():
        return None
    _next_batch_is_undrafted.put(False)
    FIX.record("repaired", "served a request without the draft model, which would ignore a setting")
    return {"draft_model": None, "draft_kind": None}


@FIX.after(server.choosing_batch)
def _batch_key(
    result: tuple[object, ...], owner: types.ResponseGenerator, /, request: Any
) -> object:
    """Keep the requests that go without the draft in batches of their own."""
    is_undrafted = owner.draft_model is not None and _ignored_by_drafts(request.args)
    return (*result, FIX.id) if is_undrafted else None


def _batch_settings(args: types.GenerationArguments) -> tuple[object, ...]:
    """Return the settings in which the requests of a batch must agree."""
    return (*sampling_of(args), bool(args.logprobs), _ignored_by_drafts(args) is None)


@FIX.after(server.receiving, versions=upstream.ONE_BATCH)
def _admit_alike(
    result: tuple[list[Any], bool], owner: types.ResponseGenerator, /, active: bool
) -> object:
    """Admit only the requests whose settings are those of the one batch."""
    arrived, should_stop = result
    if owner.draft_model is None or not arrived:
        return None
    wanted = [_batch_settings(request.args) for request in arrived]
    model = model_state(owner)
    if not active:
        model.batch_settings = wanted[0]
    # No request goes ahead of one that waits, which could otherwise wait for ever.
    count = 0
    while count < len(arrived) and wanted[count] == model.batch_settings:
        count += 1
    with owner.requests.mutex:
        owner.requests.queue.extendleft(reversed(arrived[count:]))
    return arrived[:count], should_stop
