"""After a restart or a crash, every prompt is read again.

Writes prompt caches and checkpoints to disk while the server is idle, and resumes from there
where that is quicker than computing.
"""

import time
from functools import partial

from fixserve import ModuleFix, Proceed, set_note
from fixserve_patches.mlx import disk_cache, disk_codec
from fixserve_patches.mlx.adapter.core import Cache
from fixserve_patches.mlx_lm.adapter import cache_parts, server, store, types, upstream
from fixserve_patches.mlx_lm.adapter.state import model_state, server_state
from fixserve_patches.shared.checkpoints.store import Conversation
from fixserve_patches.shared.checkpoints.tokens import has_negative, length, pack
from fixserve_patches.shared.disk import folder, states
from fixserve_patches.shared.disk.cache_files import CacheFiles
from fixserve_patches.shared.disk.process import DISK
from fixserve_patches.shared.disk.write_queue import before_signals_end_the_process

FIX = ModuleFix(
    __name__,
    setting="disk_cache_bytes",
    notice=folder.notice,
    requires=("mlx-lm.token-buffer-seed", "mlx-lm.cache-merge-guard"),
    seams=[server.queue_of],
    wraps=[server.with_job],
)

# The flags that change what a KV cache holds.
_CACHE_FLAGS = ("kv_bits", "kv_group_size", "quantized_kv_start", "max_kv_size")
# The next turn may lack the end of a prompt, where a template opens the reply.
_OPENING_TOKENS = 8
_NOT_FOR_RANKS = "Off, as the ranks of a model could not agree on what their disks hold."


@FIX.after(server.loading)
def _open_cache_files(result: object, provider: types.ModelProvider, /) -> None:
    """Open the cache files of a new model now, while its own files are those that were loaded."""
    state = model_state(provider.model)
    if state.has_opened_cache_files:
        return
    DISK.write_queue.flush()  # the states of the model before this one
    set_note(FIX.id, _NOT_FOR_RANKS if provider.is_distributed else "")
    if not provider.is_distributed and cache_parts.can_be_read_in_parts(_new_cache(provider)):
        settings = [getattr(provider.cli_args, name, None) for name in _CACHE_FLAGS]
        state.cache_files = disk_cache.cache_files_for(FIX.id, server.names_in(provider), settings)
    state.has_opened_cache_files = True


def _new_cache(provider: types.ModelProvider) -> Cache:
    return upstream.new_cache(provider.model, provider.draft_model)


def _cache_files_for(entry: store.Entry) -> CacheFiles | None:
    """Return the cache files that could hold this entry, or None if it is not for the disk."""
    # Negative ids stand for images, which are read from embeddings.
    if entry.job is None or not entry.tokens or has_negative(pack(entry.tokens)):
        return None
    return entry.job.model_state.cache_files


@FIX.at(server.taken_up)
def _check_weights(job: server.Job) -> None:
    """Empty the store if the model has other weights than at its last load.

    The store goes by a model's name, and must not hand the disk the rows of earlier weights.
    """
    cache_files = job.model_state.cache_files
    if cache_files is None:
        return
    known = server_state(job.server).cache_files
    earlier = known.get(job.provider.model_key, cache_files)
    if earlier.identity != cache_files.identity:
        store.empty_store(job.server.prompt_cache)
    known[job.provider.model_key] = cache_files
    store.checkpoints_in(job).on_kept = partial(_queue_conversation, known)


@FIX.at(store.resuming)
def _resume_from_disk(entry: store.Entry) -> None:
    """Restore a state from disk, if it holds more of the prompt than anything in memory."""
    job = entry.job
    cache_files = _cache_files_for(entry)
    if job is None or cache_files is None:
        return
    prompt = pack(entry.tokens)
    make_cache = partial(_new_cache, job.provider)
    needs_checkpoint = cache_parts.needs_checkpoints(make_cache())
    checkpoint_positions = store.checkpoints_in(job).positions(entry.model, prompt)

    def try_to_restore(variant: CacheFiles, least: int) -> None:
        least = max(least, entry.held, *checkpoint_positions)
        found = disk_cache.restore(
            variant, prompt, least, make_cache, with_checkpoint=needs_checkpoint
        )
        if found:
            entry.cache, entry.held = found
            job.is_resumed = needs_checkpoint

    try_to_restore(cache_files.variant(False), least=0)
    flags = job.provider.cli_args
    if getattr(flags, "kv_bits", None) is not None:
        # Exact rows cannot be had back from quantised ones.
        try_to_restore(cache_files.variant(True), least=getattr(flags, "quantized_kv_start", 0))


@FIX.at(store.found)
def _note_start(entry: store.Entry) -> None:
    job = entry.job
    cache_files = _cache_files_for(entry)
    if job is None or cache_files is None:
        return
    prompt = pack(entry.tokens)
    DISK.running_prompts.add(prompt, may_be_saved=job.submission.may_be_saved)
    if job.was_corrupt:  # the disk may hold the cause
        for is_quantised in (False, True):
            states.forget(cache_files.variant(is_quantised), prompt)
    if job.prefill_start is None:
        job.prefill_start = server.PrefillStart(prompt, entry.held, time.monotonic())


@FIX.at(store.storing)
def _queue_entry(entry: store.Entry) -> bool:
    """Queue an entry for the disk, whether or not memory has room for it."""
    cache_files = _cache_files_for(entry)
    if entry.job is None or cache_files is None or not entry.cache:
        return True
    tokens = pack(entry.tokens)
    if not DISK.running_prompts.may_save(tokens):
        return True
    body, others = disk_codec.split(entry.cache)
    variant = cache_files.variant(cache_parts.is_quantised(entry.cache))
    snapshot = disk_codec.snapshot_of(variant, tokens, body, others)

    start = entry.job.prefill_start
    # In a batch the latest job may be another request's.
    if start and (tokens.startswith(start.prompt) or start.prompt.startswith(tokens)):
        seconds = time.monotonic() - start.time
        cache_files.read_cost.note_computed(length(tokens) - start.cached, seconds)
        snapshot.anchor = min(length(start.prompt), length(tokens)) - _OPENING_TOKENS
    DISK.write_queue.add(snapshot)
    return True


def _queue_conversation(by_model: dict[object, CacheFiles], conversation: Conversation) -> None:
    """Queue a conversation's body and its checkpoints for the disk."""
    if not DISK.running_prompts.may_save(conversation.tokens):
        return
    body = conversation.body
    cache_files = by_model.get(conversation.model)
    if body is None or cache_files is None:
        return
    variant = cache_files.variant(body.kind)
    snapshot = disk_codec.snapshot_of(variant, conversation.tokens, body.state)
    for position, saved in conversation.checkpoints.items():
        if saved.state:
            snapshot.checkpoints[position] = disk_codec.checkpoint_of(saved.state, saved.nbytes)
    snapshot.anchor = conversation.anchor - _OPENING_TOKENS
    snapshot.source = "checkpoints"
    DISK.write_queue.add(snapshot)


@FIX.before(server.receiving)
def _write_when_idle(owner: types.ResponseGenerator, /, timeout: float | None = None) -> None:
    # The server waits for a request only while it has nothing else to do.
    is_busy = timeout is None
    if not is_busy:
        DISK.running_prompts.clear()
    DISK.write_queue.tick(is_busy=is_busy, is_wanted=lambda: not server.queue_of(owner).empty())


@FIX.around(server.generation_loop)
def _write_at_the_end(proceed: Proceed[None], /) -> None:
    proceed()
    DISK.write_queue.flush()


@FIX.before(server.listening)
def _write_before_a_signal() -> None:
    before_signals_end_the_process(DISK.write_queue.wait_for_the_loop)
