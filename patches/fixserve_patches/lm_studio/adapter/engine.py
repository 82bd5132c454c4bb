"""The stages of the engine's three ways to generate.

A model is served by a kit: one request at a time, in batches by mlx-lm's generator, or in batches
by the engine's own, which began with vision models. A release may lack either batched kit.
"""

from collections.abc import Callable, Iterator, Sequence
from queue import Queue
from threading import Event
from typing import Any, Protocol

from fixserve import Namespace
from fixserve.seam import WrapStage
from fixserve.upstream import LazyModule
from fixserve_patches.mlx.adapter.core import Array
from fixserve_patches.mlx.recovery import DEFAULT_PREFILL_STEP
from fixserve_patches.mlx_lm.adapter.eviction import entries_of_others
from fixserve_patches.mlx_lm.adapter.store import REMOVAL, empty_store, remove_entry

_KITS = "mlx_engine.model_kit"
_GENERATE = Namespace("mlx_engine.generate")
_TYPES = Namespace(f"{_KITS}.batched_model_kit_types")
_SEQUENTIAL = Namespace("mlx_engine.cache_wrapper")
_TEXT = Namespace(f"{_KITS}.batched_model_kit", if_module_exists=True)
_TEXT_KIT = _TEXT / "BatchedModelKit"
_VISION = f"{_KITS}.batched_vision"
_VISION_KIT = Namespace(f"{_VISION}.model_kit:BatchedVisionModelKit", if_module_exists=True)
_OWN_GENERATOR = Namespace(f"{_VISION}.batch_generator", if_module_exists=True)


class Token(Protocol):
    """A generated token."""

    id: int
    logprob: float


class Result(Protocol):
    """A piece of a reply, as the app gets it."""

    tokens: Sequence[Token]


class QueuedRequest(Protocol):
    """A request in a batched kit's queue. Its reply goes to `rqueue`."""

    rqueue: Queue[object]
    request_id: object
    prompt_tokens: list[int]


class BatchedKit(Protocol):
    """A kit that batches. Only the one with mlx-lm's generator has the last two attributes."""

    model: object
    _requests: Queue[object]
    _startup_complete: Event
    _batch_results: dict[int, object]
    _prompt_cache: object


class CacheWrapper(Protocol):
    """The KV cache of the running request, and the store of earlier ones."""

    _live_tokens: list[int] | None
    _history: object


class SequentialKit(Protocol):
    """A kit that serves one request at a time."""

    cache_wrapper: CacheWrapper | None


class OwnBatch(Protocol):
    """A batch of replies in the engine's own generator."""

    _next_tokens: Array


Results = Iterator[Result]

# These run in the app's thread. The first two are generators of results.
batching = _GENERATE.stage("_batched_generation", "model_kit * prompt_progress_reporter")
one_at_a_time = _GENERATE.stage("_sequential_generation", "model_kit * prompt_progress_reporter")
# This gives a context that holds the sequential kit's lock, with the event that cancels a request.
locking = _GENERATE.stage("_sequential_gen_abort_handler")
making_processors = _GENERATE.stage("setup_repetition_logits_processors")
submitting = WrapStage(*(kit.seam("generate", "* sampler") for kit in (_TEXT_KIT, _VISION_KIT)))
prefilling_alone = (_SEQUENTIAL / "CacheWrapper").stage("_prefill_cache", "model")
# These run in a batched kit's generation thread, except for `restoring`.
generation_loop = WrapStage(_TEXT_KIT.seam("_generate"), _VISION_KIT.seam("_generate"))
making_generator = _VISION_KIT.stage("_make_batch_generator")
fetching = _TEXT.stage("_prepare_prompt_cache_for_generation", "* prompt_tokens")
restoring = _VISION_KIT.stage("_prepare_request_for_insert")
sampling = _OWN_GENERATOR.stage("_sample_with_samplers", "logprobs")
decoding = (_OWN_GENERATOR / "GenerationBatch").stage("_step")
_OWN_PREFILL = _OWN_GENERATOR / "_PromptPrefill"
prefilling = _OWN_PREFILL.stage("prompt_step")
ending_prefill = _OWN_PREFILL.stage("generate")
responding = (_TYPES / "BatchedGenerationResponse").stage("__init__", "* token token_logprob")
making_store = WrapStage(_TEXT.seam("LRUPromptCache"), _SEQUENTIAL.seam("LRUPromptCache"))

BATCHED = (
    *_TEXT_KIT.seams("_requests _startup_complete _batch_results _prompt_cache model"),
    *_VISION_KIT.seams("_requests _startup_complete model"),
    *_TYPES.seams("RequestCancelled CancelGenerationRequest"),
    (_OWN_GENERATOR / "GenerationBatch").seam("_next_tokens"),
    *_OWN_PREFILL.seams("model prefill_step_size needs_processing"),
    *REMOVAL,
)
SEQUENTIAL = (*(_SEQUENTIAL / "CacheWrapper").seams("_live_tokens _history"), *REMOVAL)

types: Any = LazyModule(_TYPES.path)


def queue_of(kit: BatchedKit) -> Queue[object]:
    """Return the queue from which the kit's generation thread takes its work."""
    return kit._requests


def has_started(kit: BatchedKit) -> bool:
    """Return whether the kit has loaded its model."""
    return kit._startup_complete.is_set()


def prefill_step_of(kit: object) -> int:
    """Return how many tokens of a prompt a kit of any kind reads at a time."""
    step = getattr(kit, "prefill_step_size", None) or getattr(kit, "_prefill_step_size", None)
    return step or DEFAULT_PREFILL_STEP


def forget_batch(kit: BatchedKit, *, and_caches: bool) -> None:
    """Forget a failed batch. The engine's own generator has done all this as it failed."""
    if hasattr(kit, "_batch_results"):
        kit._batch_results.clear()
        if and_caches:
            empty_store(kit._prompt_cache)


def make_room_in_batched(kit: BatchedKit, prompts: list[list[int]]) -> None:
    """Keep only these prompts' caches. The engine's own generator keeps the others on disk."""
    if hasattr(kit, "_prompt_cache"):
        _evict_all_but(kit._prompt_cache, prompts)


def make_room_in_sequential(wrapper: CacheWrapper, *, keep_own: bool) -> None:
    """Take the stored caches out of memory: those of other conversations, or all."""
    own = wrapper._live_tokens
    _evict_all_but(wrapper._history, [own] if own and keep_own else [])


def _evict_all_but(store: Any, prompts: list[list[int]]) -> None:
    if hasattr(store, "evict_all_but"):  # the one of `prompt-cache`
        store.evict_all_but(prompts)
    else:
        for key in entries_of_others(store, prompts):
            remove_entry(store, *key)


def forget_live_cache(wrapper: CacheWrapper, *, and_others: bool) -> None:
    """Forget the running request's cache. With no tokens, it is neither stored nor used again."""
    wrapper._live_tokens = None
    if and_others:
        empty_store(wrapper._history)


def replace_input(batch: OwnBatch, replace: Callable[[Array], Array]) -> None:
    """Replace the token ids that the batch's next step will read."""
    batch._next_tokens = replace(batch._next_tokens)
