"""The stages of generating, for one sequence and in a batch."""

from collections.abc import Callable, Iterator
from typing import Any

from fixserve.seam import WrapStage
from fixserve.upstream import Attribute, Namespace
from fixserve_patches.mlx.adapter.core import Array, Cache
from fixserve_patches.mlx_lm.adapter.types import Batch, BatchGenerator
from fixserve_patches.mlx_lm.adapter.upstream import CACHE, GENERATE, ONE_STAGE, STAGED

GENERATOR = GENERATE / "BatchGenerator"
PROMPT_BATCH = (GENERATE / "PromptProcessingBatch").on(STAGED)
REPLY_BATCH = (GENERATE / "GenerationBatch").on(STAGED)
_ONE_STAGE_BATCH = (GENERATE / "Batch").on(ONE_STAGE)
_BYTE_LEVEL_DETOKENIZER = Namespace("mlx_lm.tokenizer_utils:BPEStreamingDetokenizer")

# For one sequence.
streaming = GENERATE.stage("stream_generate", "model tokenizer prompt")
generating = GENERATE.stage(
    "generate_step", "prompt model * sampler logits_processors prompt_cache"
)
speculating = GENERATE.stage(
    "speculative_generate_step",
    "prompt model draft_model * num_draft_tokens sampler logits_processors prompt_cache",
)
# The two generators of one sequence's tokens.
ALONE = (generating, speculating)
decoding_bytes = _BYTE_LEVEL_DETOKENIZER.stage("_decode_bytes", "seq")
trimming = CACHE.stage("trim_prompt_cache", "cache num_tokens")

# In a batch, in any release.
making_generator = GENERATOR.stage("__init__", "* sampler")
advancing = GENERATOR.stage("next")
stepping = GENERATOR.stage("_next")
removing = GENERATOR.stage("remove", "uids")
extracting_row = WrapStage(
    _ONE_STAGE_BATCH.seam("extract_cache", "idx"),
    PROMPT_BATCH.seam("extract_cache", "idx"),
    REPLY_BATCH.seam("extract_cache", "idx"),
)
extracting_states = CACHE.stage("ArraysCache.extract", "idx")

# In a batch with stages.
admitting = GENERATOR.on(STAGED).stage("_make_batch")
prefilling = PROMPT_BATCH.stage("prompt", "tokens")
decoding = REPLY_BATCH.stage("_step")

# In a batch of one stage.
one_stage_prefill = GENERATOR.on(ONE_STAGE).stage("_process_prompts", "prompts")
one_stage_decoding = GENERATOR.on(ONE_STAGE).stage("_step", "input_tokens")

prompt_batch: Attribute[Batch] = GENERATOR.on(STAGED).attribute("_prompt_batch")
reply_batch: Attribute[Batch] = GENERATOR.on(STAGED).attribute("_generation_batch")
# The seams that `has_prompts` and the functions for what is unread need.
PROMPTS = (
    prompt_batch,
    *GENERATOR.on(STAGED).seams("_unprocessed_sequences _currently_processing"),
)
# The seams that `uids_in` and `cache_of` need.
ROWS = (*PROMPTS, reply_batch)
# The seams that `replace_sampled` needs.
SAMPLED = REPLY_BATCH.seams("_next_tokens _next_logprobs")


def has_prompts(generator: BatchGenerator) -> bool:
    """Return whether a generator with stages has any prompt left to read."""
    return bool(generator._currently_processing or generator._unprocessed_sequences)


def _has_stages(generator: Any) -> bool:
    return not hasattr(generator, "active_batch")


def _batches(generator: Any) -> list[Any]:
    if _has_stages(generator):
        return [generator._prompt_batch, generator._generation_batch]
    return [generator.active_batch] if generator.active_batch else []


def uids_in(generator: Any) -> set[int]:
    """Return the uids of all the generator's sequences, whether they wait or have begun."""
    if _has_stages(generator):
        waiting = generator._unprocessed_sequences
    else:
        waiting = generator.unprocessed_prompts
    uids = {row[0] for row in waiting}
    for batch in _batches(generator):
        uids.update(batch.uids)
    return uids


def cache_in(batch: Any) -> Cache:
    """Return the joint cache of a batch's rows, in any release."""
    cache: Cache = batch.prompt_cache if hasattr(batch, "prompt_cache") else batch.cache
    return cache


def cache_of(generator: BatchGenerator, uid: int) -> Cache | None:
    """Return a copy of a sequence's cache, or None if the sequence has not begun."""
    for batch in _batches(generator):
        if uid in batch.uids:
            return list(batch.extract_cache(batch.uids.index(uid)))
    return None


def unread_segments(generator: BatchGenerator) -> Iterator[list[list[int]]]:
    """Yield the segments that are left of each prompt that is being read."""
    return (row[0] for row in generator._currently_processing)


def _unread_by_uid(generator: BatchGenerator) -> dict[int, list[list[int]]]:
    waiting = {row[0]: row[1] for row in generator._unprocessed_sequences}
    begun = zip(prompt_batch(generator).uids, unread_segments(generator), strict=True)
    return dict(begun) | waiting


def segments_left_of(generator: BatchGenerator, uid: int) -> list[list[int]]:
    """Return upstream's own list of a prompt's unread segments, or an empty one."""
    return _unread_by_uid(generator).get(uid, [])


def count_of_next_prompts(generator: BatchGenerator) -> int:
    """Return how many prompts the next step may read from."""
    return min(len(_unread_by_uid(generator)), generator.prefill_batch_size)


def count_of_unread_tokens(generator: BatchGenerator) -> int:
    """Return how many tokens of all its prompts a generator has yet to read."""
    prompts = _unread_by_uid(generator).values()
    return sum(len(segment) for segments in prompts for segment in segments)


def replace_sampled(batch: Batch, replace: Callable[[Array, int], Array]) -> Array:
    """Replace the ids that the next step will read, and return the new ones.

    `replace` gets the old ids and the size of the vocabulary.
    """
    vocabulary_size = batch._next_logprobs[0].shape[-1]
    batch._next_tokens = replace(batch._next_tokens, vocabulary_size)
    return batch._next_tokens
