"""The sequences of a batch must share one sampler, and before 0.5 have no processors.

BatchGenerator.insert takes samplers= and logits_processors=, with an item for each prompt. None
stands for the generator's own.
"""

from typing import Any

from fixserve import ModuleFix, Proceed, temporarily
from fixserve_patches.mlx.adapter.core import Array, Processors, Sampler, mx
from fixserve_patches.mlx_vlm.adapter import generation
from fixserve_patches.mlx_vlm.adapter.generation import forget_finished, is_staged, one_each
from fixserve_patches.mlx_vlm.adapter.row_sampler import RowSampler, greedy
from fixserve_patches.mlx_vlm.adapter.types import Batch, BatchGenerator
from fixserve_patches.mlx_vlm.adapter.upstream import ONE_STAGE, REPORT
from fixserve_patches.mlx_vlm.state import ProcessedSequence, batch_state

FIX = ModuleFix(__name__, links=(REPORT,), seams=generation.BATCHES)


@FIX.around(generation.inserting)
def _insert_samplers(
    proceed: Proceed[list[int]], generator: BatchGenerator, /, prompts: Any, *, samplers: Any = None
) -> object:
    samplers = one_each("samplers", samplers, prompts)
    if not any(samplers):
        return proceed()
    if getattr(generator, "draft_model", None) is not None:
        raise ValueError("With a draft model, all sequences share the generator's sampler.")
    uids = proceed()
    row_sampler = _row_sampler(generator)
    forget_finished(generator, row_sampler.own)
    for uid, sampler in zip(uids, samplers, strict=True):
        if sampler:
            row_sampler.own[uid] = sampler
    return uids


def _row_sampler(generator: BatchGenerator) -> RowSampler:
    """Return the generator's `RowSampler`, which takes the place of its own on first use."""
    if not isinstance(generator.sampler, RowSampler):
        is_greedy = getattr(generator, "greedy_sampling", False)
        generator.sampler = RowSampler(greedy if is_greedy else generator.sampler)
        if is_staged(generator):
            generation.reply_batch(generator).sampler = generator.sampler
    return generator.sampler


@FIX.before(generation.ending_prefill, generation.decoding)
def _name_rows(batch: Batch, /, sampler: Sampler | None = None) -> None:
    """Tell the sampler which sequences the rows of this step are."""
    # A batch of prompts is passed its sampler, and a batch of replies holds it.
    sampler = sampler or getattr(batch, "sampler", None)
    if isinstance(sampler, RowSampler):
        sampler.uids = list(batch.uids)
        batch.greedy_sampling = sampler.all_greedy


# The rest is for the releases before 0.5, whose batch takes no logits processors.


@FIX.before(generation.making_generator, versions=ONE_STAGE)
def _take_shared_processors(
    generator: BatchGenerator, /, *, logits_processors: Processors = None
) -> None:
    batch_state(generator).shared_processors = logits_processors


@FIX.around(generation.inserting, versions=ONE_STAGE)
def _insert_processors(
    proceed: Proceed[list[int]],
    generator: BatchGenerator,
    /,
    prompts: Any,
    *,
    logits_processors: Any = None,
) -> object:
    processors = one_each("logits_processors", logits_processors, prompts)
    uids = proceed()
    state = batch_state(generator)
    forget_finished(generator, state.processed_sequences)
    for uid, prompt, own in zip(uids, prompts, processors, strict=True):
        chosen = state.shared_processors if own is None else own
        if chosen:
            state.processed_sequences[uid] = ProcessedSequence(list(chosen), mx.array(prompt))
    return uids


@FIX.around(generation.one_stage_prefill)
def _note_prefill(proceed: Proceed[object], generator: BatchGenerator, /, prompts: Any) -> object:
    uids = [prompt[0] for prompt in prompts]
    with temporarily(batch_state(generator), "prefilling_uids", uids):
        return proceed()


@FIX.around(generation.one_stage_decoding)
def _process_each_row(
    proceed: Proceed[object], generator: BatchGenerator, /, input_tokens: Array
) -> object:
    """Take a step in which each row has its own sampler and logits processors."""
    state = batch_state(generator)
    batch = generator.active_batch
    uids = state.prefilling_uids or (batch.uids if batch else [])
    if isinstance(generator.sampler, RowSampler):
        generator.sampler.uids = uids
    sequences = [state.processed_sequences.get(uid) for uid in uids]
    if not any(sequences):
        return proceed()
    model = generator.model

    def model_with_processors(*model_args: Any, **model_kwargs: Any) -> Any:
        output = model(*model_args, **model_kwargs)
        rows = []
        for row, sequence in enumerate(sequences):
            logits = output.logits[row : row + 1, -1]
            if sequence is not None:
                if not state.prefilling_uids:
                    latest = input_tokens[row].astype(mx.int32)
                    sequence.tokens = mx.concatenate([sequence.tokens, latest])
                for processor in sequence.processors:
                    logits = processor(sequence.tokens, logits)
            rows.append(logits)
        output.logits = mx.concatenate(rows)[:, None]
        return output

    with temporarily(generator, "model", model_with_processors):
        return proceed()
