"""`BatchGenerator.insert` takes a sampler and logits processors for each sequence."""

from dataclasses import dataclass
from typing import Any

from fixserve import Fix, Wrap
from fixserve_patches.mlx_vlm.row_sampler import RowSampler, greedy
from fixserve_patches.mlx_vlm.upstream import (
    GENERATE,
    OLD_GENERATE,
    ONE_STAGE,
    REPORT,
    STAGED,
    Wrapped,
    is_staged,
    mx,
    on_generate,
    one_each,
    open_uids,
)

ID = "mlx-vlm.sequence-settings"


@dataclass
class _Sequence:
    """For releases that take no processors. `tokens` are its prompt and its output so far."""

    processors: list[Wrapped]
    tokens: Any


def _insert(
    wrapped: Wrapped, generator: Any, /, prompts: Any, *args: Any, samplers: Any = None, **kw: Any
) -> Any:
    samplers = one_each("samplers", samplers, prompts)
    if any(samplers) and getattr(generator, "draft_model", None) is not None:
        raise ValueError("With a draft model, all sequences share the generator's sampler.")
    processors = []
    if not is_staged(generator):
        processors = one_each("logits_processors", kw.pop("logits_processors", None), prompts)
    uids = wrapped(prompts, *args, **kw)
    if any(samplers):
        rows = _row_sampler(generator)
        rows.keep(open_uids(generator))
        rows.own |= {uid: own for uid, own in zip(uids, samplers, strict=True) if own}
    if processors:
        known, alive = vars(generator).get("fixserve_sequences", {}), open_uids(generator)
        generator.fixserve_sequences = {uid: known[uid] for uid in alive if uid in known}
        for uid, prompt, own in zip(uids, prompts, processors, strict=True):
            if chosen := vars(generator).get("fixserve_processors") if own is None else own:
                generator.fixserve_sequences[uid] = _Sequence(list(chosen), mx.array(prompt))
    return uids


def _row_sampler(generator: Any) -> RowSampler:
    if not isinstance(generator.sampler, RowSampler):
        is_greedy = getattr(generator, "greedy_sampling", False)
        generator.sampler = RowSampler(greedy if is_greedy else generator.sampler)
        if is_staged(generator):
            generator._generation_batch.sampler = generator.sampler
    rows: RowSampler = generator.sampler
    return rows


def _select(batch: Any, sampler: Any) -> None:
    if isinstance(sampler, RowSampler):
        sampler.uids = list(batch.uids)
        batch.greedy_sampling = sampler.all_greedy


def _first_token(wrapped: Wrapped, batch: Any, /, sampler: Any, *args: Any, **kwargs: Any) -> Any:
    _select(batch, sampler)
    return wrapped(sampler, *args, **kwargs)


def _staged_step(wrapped: Wrapped, batch: Any, /) -> Any:
    _select(batch, batch.sampler)
    return wrapped()


def _new_generator(
    wrapped: Wrapped, generator: Any, /, *args: Any, logits_processors: Any = None, **kwargs: Any
) -> None:
    wrapped(*args, **kwargs)
    generator.fixserve_processors = logits_processors


def _prefill(wrapped: Wrapped, generator: Any, /, prompts: Any, **kwargs: Any) -> Any:
    generator.fixserve_prefilling = [prompt[0] for prompt in prompts]
    try:
        return wrapped(prompts, **kwargs)
    finally:
        del generator.fixserve_prefilling


def _one_stage_step(
    wrapped: Wrapped, generator: Any, /, input_tokens: Any, *args: Any, **kwargs: Any
) -> Any:
    prefilling = vars(generator).get("fixserve_prefilling")
    uids, model = prefilling or generator.active_batch.uids, generator.model
    if isinstance(generator.sampler, RowSampler):
        generator.sampler.uids = uids
    sequences = [vars(generator).get("fixserve_sequences", {}).get(uid) for uid in uids]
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
    wraps=(
        *on_generate("BatchGenerator.insert", _insert, "prompts"),
        Wrap(
            f"{GENERATE}:PromptProcessingBatch.generate",
            _first_token,
            parameters=("sampler",),
            versions=STAGED,
        ),
        Wrap(f"{GENERATE}:GenerationBatch._step", _staged_step, versions=STAGED),
        Wrap(f"{OLD_GENERATE}:BatchGenerator.__init__", _new_generator, versions=ONE_STAGE),
        Wrap(
            f"{OLD_GENERATE}:BatchGenerator._process_prompts",
            _prefill,
            parameters=("prompts",),
            versions=ONE_STAGE,
        ),
        Wrap(
            f"{OLD_GENERATE}:BatchGenerator._step",
            _one_stage_step,
            parameters=("input_tokens",),
            versions=ONE_STAGE,
        ),
    ),
)
