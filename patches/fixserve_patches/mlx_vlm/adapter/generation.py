"""The stages of generating, for one sequence and in a batch."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from fixserve import Seam
from fixserve.seam import WrapStage
from fixserve.upstream import Attribute
from fixserve_patches.mlx.adapter.core import mx
from fixserve_patches.mlx_vlm.adapter.types import Batch, BatchGenerator
from fixserve_patches.mlx_vlm.adapter.upstream import GENERATE, GROUPED, OLD_GENERATE, UTILS

T = TypeVar("T")

_GENERATOR = GENERATE / "BatchGenerator"
_OLD_GENERATOR = OLD_GENERATE / "BatchGenerator"
PROMPT_BATCH = GENERATE / "PromptProcessingBatch"


def _in_all(name: str, parameters: str = "") -> tuple[Seam, Seam]:
    """Return the seams of a function that all releases have, in its old module and its new one."""
    return OLD_GENERATE.seam(name, parameters), GENERATE.seam(name, parameters)


preparing_inputs = UTILS.stage("prepare_inputs", "processor")
streaming = OLD_GENERATE.stage("stream_generate")
generating = WrapStage(*_in_all("generate_step", "input_ids model * sampler logits_processors"))
making_processors = WrapStage(*_in_all("make_logits_processors"))
generating_batch = WrapStage(*_in_all("_generate_batch", "model processor"))

making_generator = WrapStage(*_in_all("BatchGenerator.__init__", "model processor * stop_tokens"))
inserting = WrapStage(
    _OLD_GENERATOR.seam("insert", "prompts"),
    _GENERATOR.seam("insert", "prompts max_tokens prompt_kwargs"),
)
advancing = WrapStage(*_in_all("BatchGenerator.next"))
only_decoding = _GENERATOR.on(">=0.8").stage("decode_step")
# The methods by which a BatchGenerator hands out tokens. One may call the other.
HANDING_OUT = advancing, only_decoding
only_prefilling = _GENERATOR.on(">=0.8").stage("prefill_step")
removing = _GENERATOR.stage("remove", "uid")
choosing_inputs = PROMPT_BATCH.stage("_prompt_kwargs_for_step")
prefilling = PROMPT_BATCH.stage("prompt_step")
ending_prefill = PROMPT_BATCH.stage("generate", "sampler")
decoding = GENERATE.stage("GenerationBatch._step")
sampling = GENERATE.stage("_sample_with_positions", "sampler logprobs")
sampling_batch = GENERATE.on(GROUPED).stage("_sample_batch_tokens", "logits")

one_stage_caching = OLD_GENERATE.stage("_make_cache", "model left_padding")
one_stage_prefill = _OLD_GENERATOR.stage("_process_prompts", "prompts")
one_stage_decoding = _OLD_GENERATOR.stage("_step", "input_tokens")

# A fix that uses any of these names, or a function below that does, lists them among its seams.
BATCHES = _GENERATOR.seams("_prompt_batch _generation_batch")
reply_batch: Attribute[Batch] = _GENERATOR.attribute("_generation_batch")
waiting: Attribute[Sequence[tuple[Any, ...]]] = _GENERATOR.attribute("_unprocessed_sequences")
STEPS = PROMPT_BATCH.seams("model prefill_step_size needs_processing")
INPUTS = PROMPT_BATCH.seams("_prompt_kwargs")
CONTEXTS = PROMPT_BATCH.seams("_apc_meta _token_context")
PREFILLS = (
    *BATCHES,
    *PROMPT_BATCH.seams("_apc_manager _apc_meta"),
    *PROMPT_BATCH.seams("_row_real_tokens_processed _apc_prompt_cache_for_store"),
)
LOGPROBS = (*BATCHES, *(GENERATE / "GenerationBatch").seams("_next_lps _next_top_idx _next_top_lp"))


def is_staged(generator: BatchGenerator) -> bool:
    """Return whether the generator has separate batches for prompts and for replies."""
    return not hasattr(generator, "active_batch")


def is_reading_a_prompt(generator: BatchGenerator) -> bool:
    """Return whether a generator with stages has begun a prefill, and not ended it."""
    return generator._prompt_batch is not None


def forget_finished(generator: BatchGenerator, known: dict[int, T]) -> None:
    """Drop from `known`, which is keyed by uid, the sequences that the generator is done with."""
    if is_staged(generator):
        batches: list[Any] = [generator._prompt_batch, generator._generation_batch]
    else:
        batches = [generator.active_batch]
    uids = {sequence[0] for sequence in generator.unprocessed_prompts}
    for batch in batches:
        if batch is not None:
            uids.update(batch.uids)
    for uid in known.keys() - uids:
        del known[uid]


def one_each(name: str, values: Sequence[T] | None, prompts: Sequence[object]) -> list[T | None]:
    """Return an argument of `insert` as a list with an item for each prompt."""
    if values is None:
        return [None] * len(prompts)
    if len(values) != len(prompts):
        raise ValueError(f"{name} needs an item for each of the {len(prompts)} prompts, or None.")
    return list(values)


def edit_inputs(batch: Batch, edit: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Replace the inputs that a batch of prompts passes to the model beside its tokens."""
    batch._prompt_kwargs = edit(batch._prompt_kwargs)


def show_whole_prompts(batch: Batch) -> None:
    """Show the logits processors each whole prompt, even if its prefix came from the cache."""
    for row, cached in enumerate(batch._apc_meta or ()):
        if cached and cached.get("prefix_len") and batch._token_context:
            batch._token_context[row] = list(cached["full_input_ids"])


def store_prefill(generator: BatchGenerator, uid: int) -> int:
    """Store what has been prefilled of a prompt in the prompt cache, and return its length."""
    batch: Any = generator._prompt_batch
    if batch is None or uid not in batch.uids or not (batch._apc_manager and batch._apc_meta):
        return 0
    row = batch.uids.index(uid)
    lookup = batch._apc_meta[row]
    if not lookup:
        return 0
    prompt = lookup["full_input_ids"]
    prefilled = batch._row_real_tokens_processed(row)
    if not lookup.get("prefix_len", 0) < prefilled < len(prompt):
        return 0
    cache = batch._apc_prompt_cache_for_store(row)
    if not cache:
        return 0
    is_stored = batch._apc_manager.store_exact_cache(
        prompt[:prefilled], cache, extra_hash=lookup.get("extra_hash", 0)
    )
    return int(prefilled) if is_stored else 0


def start_logprobs(generator: BatchGenerator, top: int) -> None:
    """Turn on logprobs in a batch that was made without them.

    The rows that are already running get zeros, which their requests never read.
    """
    batch = generator._generation_batch
    for owner in (generator, batch):
        owner.compute_logprobs = True
        owner.top_logprobs_k = top
    if rows := len(batch):
        batch._next_lps = mx.zeros(rows)
        if top:
            batch._next_top_idx = mx.zeros((rows, top), mx.int32)
            batch._next_top_lp = mx.zeros((rows, top))
