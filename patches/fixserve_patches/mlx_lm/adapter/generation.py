"""The stages of generating, for one sequence and in a batch."""

from collections.abc import Callable, Iterator
from typing import Any

from fixserve.seam import WrapStage
from fixserve.upstream import Attribute, Namespace
from fixserve_patches.mlx.adapter.core import Array, Cache
from fixserve_patches.mlx_lm.adapter.types import Batch, BatchGenerator
from fixserve_patches.mlx_lm.adapter.upstream import CACHE, GENERATE, ONE_STAGE, STAGED

_WITHOUT_DRAFT = "prompt model * sampler logits_processors prompt_cache"
_WITH_DRAFT = "prompt model draft_model * num_draft_tokens sampler logits_processors prompt_cache"
_ORDER_ALONE = (
    "token-int32 memory-budget kv-bits-layers checkpoint-rescue cache-merge-guard "
    "token-buffer-seed draft-cache-split graceful-decode draft-rollback settle-caches"
)
GENERATOR = GENERATE / "BatchGenerator"
_ONE_STAGE = GENERATOR.on(ONE_STAGE)
PROMPT_BATCH = (GENERATE / "PromptProcessingBatch").on(STAGED)
REPLY_BATCH = (GENERATE / "GenerationBatch").on(STAGED)

streaming = GENERATE.stage(
    "stream_generate", "model tokenizer prompt", order="token-int32 graceful-decode"
)
generating = GENERATE.stage("generate_step", _WITHOUT_DRAFT, order=_ORDER_ALONE)
speculating = GENERATE.stage("speculative_generate_step", _WITH_DRAFT, order=_ORDER_ALONE)
# The token generators that serve one sequence.
ALONE = generating, speculating
_BYTE_LEVEL = Namespace("mlx_lm.tokenizer_utils:BPEStreamingDetokenizer")
decoding_bytes = _BYTE_LEVEL.stage("_decode_bytes", "seq")
trimming = CACHE.stage("trim_prompt_cache", "cache num_tokens", order="draft-rollback safe-trim")

making_generator = GENERATOR.stage("__init__", "* sampler", order="token-int32 graceful-decode")
advancing = GENERATOR.stage("next", order="memory-budget own-top-logprobs")
stepping = GENERATOR.stage(
    "_next", order="token-int32 unpadded-prefill checkpoint-rescue settle-caches"
)
removing = GENERATOR.stage("remove", "uids", order="abandoned-requests checkpoint-rescue")
admitting = GENERATOR.on(STAGED).stage("_make_batch")
prefilling = PROMPT_BATCH.stage("prompt", "tokens")
decoding = REPLY_BATCH.stage("_step", order="token-int32 settle-caches")
one_stage_prefill = _ONE_STAGE.stage(
    "_process_prompts", "prompts", order="unpadded-prefill prefill-alone graceful-decode"
)
one_stage_decoding = _ONE_STAGE.stage("_step", "input_tokens", order="token-int32 prefill-alone")
_BATCHES = ((GENERATE / "Batch").on(ONE_STAGE), PROMPT_BATCH, REPLY_BATCH)
extracting_row = WrapStage(
    *(batch.seam("extract_cache", "idx") for batch in _BATCHES),
    order="graceful-decode token-buffer-seed settle-caches",
)
extracting_states = CACHE.stage(
    "ArraysCache.extract", "idx", order="cache-merge-guard settle-caches"
)

prompt_batch: Attribute[Batch] = GENERATOR.on(STAGED).attribute("_prompt_batch")
PROMPTS = prompt_batch, *GENERATOR.on(STAGED).seams("_unprocessed_sequences _currently_processing")
ROWS = (*PROMPTS, GENERATOR.on(STAGED).seam("_generation_batch"))
SAMPLED = REPLY_BATCH.seams("_next_tokens _next_logprobs")


def has_prompts(generator: BatchGenerator) -> bool:
    return bool(generator._currently_processing or generator._unprocessed_sequences)


def _batches(generator: Any) -> list[Any]:
    if hasattr(generator, "active_batch"):
        return [generator.active_batch] if generator.active_batch else []
    return [generator._prompt_batch, generator._generation_batch]


def uids_in(generator: Any) -> set[int]:
    """Of all its sequences."""
    is_staged = not hasattr(generator, "active_batch")
    waiting = generator._unprocessed_sequences if is_staged else generator.unprocessed_prompts
    return {row[0] for row in waiting}.union(*(batch.uids for batch in _batches(generator)))


def cache_in(batch: Any) -> Cache:
    """Returns the joint cache of a batch's rows, in any release."""
    cache: Cache = batch.prompt_cache if hasattr(batch, "prompt_cache") else batch.cache
    return cache


def cache_of(generator: BatchGenerator, uid: int) -> Cache | None:
    """A copy, unless the sequence has not begun."""
    batch = next((batch for batch in _batches(generator) if uid in batch.uids), None)
    return None if batch is None else list(batch.extract_cache(batch.uids.index(uid)))


def unread_segments(generator: BatchGenerator) -> Iterator[list[list[int]]]:
    """Of each prompt that is being read."""
    return (row[0] for row in generator._currently_processing)


def replace_sampled(batch: Batch, replace: Callable[[Array, int], Array]) -> Array:
    """`replace` gets the ids that the next step will read, and the size of the vocabulary."""
    batch._next_tokens = replace(batch._next_tokens, batch._next_logprobs[0].shape[-1])
    return batch._next_tokens
