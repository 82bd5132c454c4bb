"""`BatchGenerator.insert` takes a sampler and logits processors for each sequence."""

from dataclasses import dataclass, field
from typing import Any

from fixserve import Fix
from fixserve_patches.features.mlx.adapter.core import Array, Processor, Sampler, mx
from fixserve_patches.features.upstream import Wrapped, attached
from fixserve_patches.mlx_vlm.adapter import generation
from fixserve_patches.mlx_vlm.adapter.generation import forget_finished, is_staged, one_each
from fixserve_patches.mlx_vlm.adapter.row_sampler import RowSampler, greedy
from fixserve_patches.mlx_vlm.adapter.types import Batch, BatchGenerator
from fixserve_patches.mlx_vlm.adapter.upstream import ONE_STAGE, REPORT

ID = "mlx-vlm.sequence-settings"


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


def _insert(
    wrapped: Wrapped[Any],
    generator: BatchGenerator,
    /,
    prompts: Any,
    *args: object,
    samplers: Any = None,
    **kw: Any,
) -> object:
    samplers = one_each("samplers", samplers, prompts)
    if any(samplers) and getattr(generator, "draft_model", None) is not None:
        raise ValueError("With a draft model, all sequences share the generator's sampler.")
    processors = []
    if not is_staged(generator):
        processors = one_each("logits_processors", kw.pop("logits_processors", None), prompts)
    uids = wrapped(prompts, *args, **kw)
    if any(samplers):
        rows = _row_sampler(generator)
        forget_finished(generator, rows.own)
        rows.own |= {uid: own for uid, own in zip(uids, samplers, strict=True) if own}
    if processors:
        forget_finished(generator, (known := processors_of(generator)).sequences)
        for uid, prompt, own in zip(uids, prompts, processors, strict=True):
            if chosen := known.shared if own is None else own:
                known.sequences[uid] = _Sequence(list(chosen), mx.array(prompt))
    return uids


def _row_sampler(generator: BatchGenerator) -> RowSampler:
    if not isinstance(generator.sampler, RowSampler):
        is_greedy = getattr(generator, "greedy_sampling", False)
        generator.sampler = RowSampler(greedy if is_greedy else generator.sampler)
        if is_staged(generator):
            generation.reply_batch(generator).sampler = generator.sampler
    return generator.sampler


def _select(batch: Batch, sampler: Sampler) -> None:
    if isinstance(sampler, RowSampler):
        sampler.uids = list(batch.uids)
        batch.greedy_sampling = sampler.all_greedy


def _first_token(
    wrapped: Wrapped[object], batch: Batch, /, sampler: Sampler, *args: object, **kwargs: object
) -> object:
    _select(batch, sampler)
    return wrapped(sampler, *args, **kwargs)


def _staged_step(wrapped: Wrapped[object], batch: Batch, /) -> object:
    _select(batch, batch.sampler)
    return wrapped()


def _new_generator(
    wrapped: Wrapped[object],
    generator: BatchGenerator,
    /,
    *args: object,
    logits_processors: Any = None,
    **kwargs: object,
) -> None:
    wrapped(*args, **kwargs)
    processors_of(generator).shared = logits_processors


def _prefill(
    wrapped: Wrapped[object], generator: BatchGenerator, /, prompts: Any, **kwargs: object
) -> object:
    processors_of(generator).prefilling = [prompt[0] for prompt in prompts]
    try:
        return wrapped(prompts, **kwargs)
    finally:
        processors_of(generator).prefilling = None


def _one_stage_step(
    wrapped: Wrapped[object],
    generator: BatchGenerator,
    /,
    input_tokens: Array,
    *args: object,
    **kwargs: object,
) -> object:
    known, batch, model = processors_of(generator), generator.active_batch, generator.model
    uids = (prefilling := known.prefilling) or (batch.uids if batch else [])
    if isinstance(generator.sampler, RowSampler):
        generator.sampler.uids = uids
    sequences = [known.sequences.get(uid) for uid in uids]
    if not any(sequences):
        return wrapped(input_tokens, *args, **kwargs)

    def processed(*model_args: Any, **model_kwargs: Any) -> Any:
        output, rows = model(*model_args, **model_kwargs), []
        for row, sequence in enumerate(sequences):
            logits = output.logits[row : row + 1, -1]
            if sequence is not None:
                if not prefilling:
                    sequence.tokens = mx.concatenate(
                        [sequence.tokens, input_tokens[row].astype(mx.int32)]
                    )
                for processor in sequence.processors:
                    logits = processor(sequence.tokens, logits)
            rows.append(logits)
        output.logits = mx.concatenate(rows)[:, None]
        return output

    generator.model = processed
    try:
        return wrapped(input_tokens, *args, **kwargs)
    finally:
        generator.model = model


FIX = Fix(
    id=ID,
    symptom="The sequences of a batch must share one sampler, and before 0.5 have no processors.",
    remedy=(
        "BatchGenerator.insert takes samplers= and logits_processors=, with an item for each "
        "prompt. None stands for the generator's own."
    ),
    links=(REPORT,),
    seams=generation.BATCHES,
    wraps=(
        generation.inserting(_insert),
        generation.ending_prefill(_first_token),
        generation.decoding(_staged_step),
        generation.making_generator(_new_generator, ONE_STAGE),
        generation.one_stage_prefill(_prefill),
        generation.one_stage_decoding(_one_stage_step),
    ),
)
