"""The prompts that a `BatchGenerator` is reading or has yet to read, and their checkpoints."""

from importlib import import_module
from typing import Any, NamedTuple

from fixserve import Namespace
from fixserve_patches.mlx_vlm.adapter.types import BatchGenerator
from fixserve_patches.mlx_vlm.adapter.upstream import GENERATE, WITH_ADMISSION

_GENERATOR = (GENERATE / "BatchGenerator").on(WITH_ADMISSION)
_PROMPT_BATCH = (GENERATE / "PromptProcessingBatch").on(WITH_ADMISSION)
_COMMON = Namespace("mlx_vlm.generate.common", WITH_ADMISSION)

# It chooses the waiting sequences that are read together, and gives each one's hit in the cache.
admitting = _GENERATOR.stage("_admit_prefill", "sequences")
advancing = _GENERATOR.stage("_advance_prompt_batch")
SEAMS = (
    *_GENERATOR.seams("_prompt_batch _unprocessed_sequences _release_prefill_pick"),
    *_GENERATOR.seams("_apc_extra_hash _apc_prefix_has_media_tokens"),
    *_PROMPT_BATCH.seams("_apc_meta _row_real_tokens_processed _apc_pending_checkpoint"),
    _COMMON.seam("_chunked_prefill_enabled", "model * input_ids"),
)


class Prompt(NamedTuple):
    """A prompt's tokens, and the hash of all else that keeps its KV cache from another's."""

    tokens: list[int]
    extra_hash: int


class Row(NamedTuple):
    """A prompt that was begun at token `cached`, and has been read up to token `read`."""

    index_in_batch: int
    prompt: Prompt
    cached: int
    read: int


def prompt_of(generator: Any, sequence: tuple[Any, ...]) -> Prompt | None:
    """Return the prompt of a waiting sequence, or None if it has an image or a sound."""
    _, tokens, _, inputs, *_ = sequence
    if generator._apc_prefix_has_media_tokens(tokens, len(tokens)):
        return None
    return Prompt(tokens, generator._apc_extra_hash(inputs or {}))


def waiting(generator: Any) -> dict[int, tuple[Any, ...]]:
    """Return the sequences whose prefill has not begun, by their uids."""
    return {sequence[0]: sequence for sequence in generator._unprocessed_sequences}


def rows_of(batch: Any) -> list[Row]:
    """Return the rows of a batch of prompts, as far as the prompt cache knows them."""
    rows = []
    for index, lookup in enumerate(batch._apc_meta):
        if lookup:
            prompt = Prompt(lookup["full_input_ids"], lookup["extra_hash"])
            read = int(batch._row_real_tokens_processed(index))
            rows.append(Row(index, prompt, lookup["prefix_len"], read))
    return rows


def prompt_batch_of(generator: BatchGenerator) -> Any:
    """Return the batch of prompts that is being read, or None."""
    return generator._prompt_batch


def release(generator: Any, hit: object) -> None:
    """Give back what a lookup has taken from the prompt cache."""
    generator._release_prefill_pick(hit)


def add_checkpoint(batch: Any, row: Row, position: int) -> bool:
    """Have a row's state stored at `position`, and after that only at its end.

    The cache holds few states, so any others would push that one out. Return False for a model that
    is cached in blocks.
    """
    lookup = batch._apc_meta[row.index_in_batch]
    planned = lookup.get("checkpoint_lengths")
    if not planned or position >= planned[-1]:
        return False
    earlier = [length for length in planned if length < position]
    lookup["checkpoint_lengths"] = [*earlier, position, planned[-1]]
    return True


def is_read_in_steps(model: object, input_ids: object) -> bool:
    """Return whether the server cuts the prefill of this text into steps."""
    return bool(import_module(_COMMON.path)._chunked_prefill_enabled(model, input_ids=input_ids))
