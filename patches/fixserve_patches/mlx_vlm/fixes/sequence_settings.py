"""The sequences of a batch must share one sampler, and before 0.5 have no processors.

BatchGenerator.insert takes samplers= and logits_processors=, with an item for each prompt. None
stands for the generator's own.
"""

from dataclasses import dataclass, field
from typing import Any

from fixserve import ModuleFix, Proceed, attached, temporarily
from fixserve_patches.mlx.adapter.core import Array, Processor, Processors, Sampler, mx
from fixserve_patches.mlx_vlm.adapter import generation
from fixserve_patches.mlx_vlm.adapter.generation import forget_finished, is_staged, one_each
from fixserve_patches.mlx_vlm.adapter.row_sampler import RowSampler, greedy
from fixserve_patches.mlx_vlm.adapter.types import Batch, BatchGenerator
from fixserve_patches.mlx_vlm.adapter.upstream import ONE_STAGE, REPORT

FIX = ModuleFix(__name__, links=(REPORT,), seams=generation.BATCHES)


@dataclass
class _Sequence:
    """For releases that take no processors. `tokens` are its prompt and its output so far."""

    processors: list[Processor]
    tokens: Array


@dataclass
class _Processors:
    """Of a generator: the `shared` ones, and each sequence's. It may be `prefilling` some."""

    shared: list[Processor] | None = None
    sequences: dict[int, _Sequence] = field(default_factory=dict)
    prefilling: list[int] | None = None


def processors_of(generator: BatchGenerator) -> _Processors:
    return attached(generator, "processors", _Processors)


@FIX.around(generation.inserting)
def _insert(
    proceed: Proceed[list[int]], generator: BatchGenerator, /, prompts: Any, *, samplers: Any = None
) -> object:
    samplers = one_each("samplers", samplers, prompts)
    if any(samplers) and getattr(generator, "draft_model", None) is not None:
        raise ValueError("With a draft model, all sequences share the generator's sampler.")
    uids = proceed()
    if any(samplers):
        rows = _row_sampler(generator)
        forget_finished(generator, rows.own)
        rows.own |= {uid: own for uid, own in zip(uids, samplers, strict=True) if own}
    return uids


def _row_sampler(generator: BatchGenerator) -> RowSampler:
    if not isinstance(generator.sampler, RowSampler):
        is_greedy = getattr(generator, "greedy_sampling", False)
        generator.sampler = RowSampler(greedy if is_greedy else generator.sampler)
        if is_staged(generator):
            generation.reply_batch(generator).sampler = generator.sampler
    return generator.sampler


@FIX.around(generation.inserting, versions=ONE_STAGE)
def _insert_processors(
    proceed: Proceed[list[int]],
    generator: BatchGenerator,
    /,
    prompts: Any,
    *,
    logits_processors: Any = None,
) -> object:
    processors, uids = one_each("logits_processors", logits_processors, prompts), proceed()
    forget_finished(generator, (known := processors_of(generator)).sequences)
    for uid, prompt, own in zip(uids, prompts, processors, strict=True):
        if chosen := known.shared if own is None else own:
            known.sequences[uid] = _Sequence(list(chosen), mx.array(prompt))
    return uids


@FIX.before(generation.ending_prefill, generation.decoding)
def _staged_step(batch: Batch, /, sampler: Sampler | None = None) -> None:
    """A batch of prompts is passed its sampler, and a batch of replies holds it."""
    if isinstance(sampler := sampler or getattr(batch, "sampler", None), RowSampler):
        sampler.uids = list(batch.uids)
        batch.greedy_sampling = sampler.all_greedy


@FIX.before(generation.making_generator, versions=ONE_STAGE)
def _new_generator(generator: BatchGenerator, /, *, logits_processors: Processors = None) -> None:
    processors_of(generator).shared = logits_processors


@FIX.around(generation.one_stage_prefill)
def _prefill(proceed: Proceed[object], generator: BatchGenerator, /, prompts: Any) -> object:
    with temporarily(processors_of(generator), "prefilling", [prompt[0] for prompt in prompts]):
        return proceed()


@FIX.around(generation.one_stage_decoding)
def _one_stage_step(
    proceed: Proceed[object], generator: BatchGenerator, /, input_tokens: Array
) -> object:
    known, batch, model = processors_of(generator), generator.active_batch, generator.model
    uids = (prefilling := known.prefilling) or (batch.uids if batch else [])
    if isinstance(generator.sampler, RowSampler):
        generator.sampler.uids = uids
    sequences = [known.sequences.get(uid) for uid in uids]
    if not any(sequences):
        return proceed()

    def processed(*model_args: Any, **model_kwargs: Any) -> Any:
        output, rows = model(*model_args, **model_kwargs), []
        for row, sequence in enumerate(sequences):
            logits = output.logits[row : row + 1, -1]
            if sequence is not None:
                if not prefilling:
                    latest = input_tokens[row].astype(mx.int32)
                    sequence.tokens = mx.concatenate([sequence.tokens, latest])
                for processor in sequence.processors:
                    logits = processor(sequence.tokens, logits)
            rows.append(logits)
        output.logits = mx.concatenate(rows)[:, None]
        return output

    with temporarily(generator, "model", processed):
        return proceed()
