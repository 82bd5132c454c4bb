"""The server runs all requests in one batch, each with its own sampling settings."""

from typing import Any

from fixserve import Fix, Wrap
from fixserve_patches.mlx_vlm import sequence_settings
from fixserve_patches.mlx_vlm.row_sampler import greedy
from fixserve_patches.mlx_vlm.upstream import (
    GENERATE,
    GROUPED,
    REPORT,
    RESPONDER,
    STAGED,
    Wrapped,
    mx,
)

ID = "mlx-vlm.shared-batch"

_SETTINGS = ("temperature", "top_p", "top_k", "seed", "top_n_sigma", "p_less", "typical_p")
_MAX_KNOWN_SAMPLERS = 256


class _Processors(list[Any]):
    """The server hands this list to `insert`, so it can bring the request's other settings."""

    sampler: Wrapped
    top_logprobs: int | None


def _make_processors(wrapped: Wrapped, responder: Any, /, args: Any, *more: Any, **kw: Any) -> Any:
    if responder.draft_model is not None:
        return wrapped(args, *more, **kw)
    processors = _Processors(wrapped(args, *more, **kw))
    # Requests with the same settings get the same sampler, and so are sampled in one call.
    known = vars(responder).setdefault("fixserve_samplers", {})
    if len(known) >= _MAX_KNOWN_SAMPLERS:
        known.clear()
    if (key := tuple(getattr(args, name, None) for name in _SETTINGS)) not in known:
        known[key] = responder._make_sampler(args) or greedy
    processors.sampler = known[key]
    processors.top_logprobs = responder.top_logprobs_k if args.logprobs else None
    return processors


def _insert(wrapped: Wrapped, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
    processors = (kwargs.get("logits_processors") or [None])[0]
    if isinstance(processors, _Processors) and not kwargs.get("resumable"):
        kwargs["samplers"] = [processors.sampler]
        if processors.top_logprobs is not None and not generator.compute_logprobs:
            _start_logprobs(generator, processors.top_logprobs)
    return wrapped(*args, **kwargs)


def _start_logprobs(generator: Any, top: int) -> None:
    """The batch was made for a request that wanted none. Its rows get blanks that go unread."""
    batch = generator._generation_batch
    for owner in (generator, batch):
        owner.compute_logprobs, owner.top_logprobs_k = True, top
    if rows := len(batch):
        batch._next_lps = mx.zeros(rows)
        if top:
            batch._next_top_idx = mx.zeros((rows, top), mx.int32)
            batch._next_top_lp = mx.zeros((rows, top))


def _batch_key(wrapped: Wrapped, responder: Any, /, request: Any) -> Any:
    # A draft, and a reply that can be paused, take their sampler from their batch.
    if responder.draft_model is not None or request.session is not None:
        return wrapped(request)
    return (ID, bool(request.args.logprobs))


FIX = Fix(
    id=ID,
    symptom="A request is sampled with a neighbour's settings, or from 0.7.12 needs its own batch.",
    remedy="Runs requests in one batch, each with its own sampler.",
    affects=STAGED,
    links=(REPORT,),
    requires=(sequence_settings.ID,),
    serving=True,
    wraps=(
        Wrap(f"{RESPONDER}._make_logits_processors", _make_processors, parameters=("args",)),
        Wrap(f"{GENERATE}:BatchGenerator.insert", _insert),
        Wrap(f"{RESPONDER}._batch_key", _batch_key, parameters=("request",), versions=GROUPED),
    ),
)
