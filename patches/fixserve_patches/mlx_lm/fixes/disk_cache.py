"""After a restart or a crash, every prompt is read again.

Writes prompt caches and checkpoints to disk while the server is idle, and resumes from there
where that is quicker than computing.
"""

import time
from functools import partial

from fixserve import ModuleFix, Proceed, attached, set_note
from fixserve_patches.mlx import disk_cache, disk_codec
from fixserve_patches.mlx_lm.adapter import cache_parts, server, store, types, upstream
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

_SETTINGS = ("kv_bits", "kv_group_size", "quantized_kv_start", "max_kv_size")
# The next turn may lack the end of a prompt, where a template opens the reply.
_OPENING_TOKENS = 8
_NOT_FOR_RANKS = "Off, as the ranks of a model could not agree on what their disks hold."


@FIX.after(server.loading)
def _open_shelf(result: object, provider: types.ModelProvider, /) -> None:
    """Now, while the files are those that were loaded."""

    def make() -> CacheFiles | None:
        DISK.write_queue.flush()  # the states of the model before this one
        set_note(FIX.id, _NOT_FOR_RANKS * provider.is_distributed)
        names = server.names_in(provider)
        if provider.is_distributed or not cache_parts.can_be_read_in_parts(_blank(provider)):
            return None
        settings = [getattr(provider.cli_args, name, None) for name in _SETTINGS]
        return disk_cache.cache_files_for(FIX.id, names, settings)

    attached(provider.model, "shelf", make)


def _blank(provider: types.ModelProvider) -> list[object]:
    return upstream.new_cache(provider.model, provider.draft_model)


def _shelf_of(entry: store.Entry) -> CacheFiles | None:
    """Negative ids stand for images, which are read from embeddings."""
    if entry.job is None or not entry.tokens or has_negative(pack(entry.tokens)):
        return None
    return getattr(entry.job.provider.model, "fixserve_shelf", None)


@FIX.at(server.taken_up)
def _check_weights(job: server.Job) -> None:
    """Memory goes by a model's name, and must not hand the disk the rows of earlier weights."""
    if cache_files := getattr(job.provider.model, "fixserve_shelf", None):
        known = attached(job.server, "shelves", dict[object, CacheFiles])
        if known.setdefault(job.provider.model_key, cache_files).identity != cache_files.identity:
            store.empty_store(job.server.prompt_cache)
        known[job.provider.model_key] = cache_files
        store.checkpoints_in(job).on_kept = partial(_keep_conversation, known)


@FIX.at(store.searching)
def _search(entry: store.Entry, search: store.Search, tokens: list[int]) -> None:
    search(tokens)
    if (job := entry.job) is None or (cache_files := _shelf_of(entry)) is None:
        return
    prompt, blank = pack(tokens), partial(_blank, job.provider)
    needs_checkpoint = cache_parts.needs_checkpoints(blank())
    held = max([entry.held, *store.checkpoints_in(job).positions(entry.model, prompt)])
    flags = job.provider.cli_args
    for is_quantised in (False, True)[: 1 + (getattr(flags, "kv_bits", None) is not None)]:
        # Exact rows cannot be had back from quantised ones.
        least = max(held, getattr(flags, "quantized_kv_start", 0) if is_quantised else 0)
        variant = cache_files.variant(is_quantised)
        if found := disk_cache.restore(
            variant, prompt, least, blank, with_checkpoint=needs_checkpoint
        ):
            (entry.cache, entry.held), job.is_resumed = found, needs_checkpoint
            held = entry.held


@FIX.at(store.found)
def _note_start(entry: store.Entry) -> None:
    if (job := entry.job) is None or (cache_files := _shelf_of(entry)) is None:
        return
    may_be_saved = job.submission is not None and job.submission.may_be_saved
    DISK.running_prompts.add(pack(entry.tokens), may_be_saved=may_be_saved)
    if job.was_corrupt:  # the disk may hold the cause
        for is_quantised in (False, True):
            states.forget(cache_files.variant(is_quantised), pack(entry.tokens))
    attached(job, "start", lambda: (time.monotonic(), entry.held, pack(entry.tokens)))


@FIX.at(store.storing)
def _keep_entry(entry: store.Entry) -> bool:
    cache_files = _shelf_of(entry)
    if cache_files and entry.cache and DISK.running_prompts.may_save(pack(entry.tokens)):
        body, others = disk_codec.split(entry.cache)
        tokens, variant = (
            pack(entry.tokens),
            cache_files.variant(cache_parts.is_quantised(entry.cache)),
        )
        snapshot = disk_codec.snapshot_of(variant, tokens, body, others)
        if start := getattr(entry.job, "fixserve_start", None):
            began, held, prompt = start
            # In a batch the latest job may be another's.
            if tokens.startswith(prompt) or prompt.startswith(tokens):
                cache_files.read_cost.note_computed(length(tokens) - held, time.monotonic() - began)
                snapshot.anchor = min(length(prompt), length(tokens)) - _OPENING_TOKENS
        DISK.write_queue.add(snapshot)
    return True


def _keep_conversation(shelves: dict[object, CacheFiles], conversation: Conversation) -> None:
    if not DISK.running_prompts.may_save(conversation.tokens):
        return
    if (body := conversation.body) and (cache_files := shelves.get(conversation.model)):
        snapshot = disk_codec.snapshot_of(
            cache_files.variant(body.kind), conversation.tokens, body.state
        )
        for at, saved in conversation.checkpoints.items():
            if saved.state:
                snapshot.checkpoints[at] = disk_codec.checkpoint_of(saved.state, saved.nbytes)
        snapshot.anchor, snapshot.source = conversation.anchor - _OPENING_TOKENS, "checkpoints"
        DISK.write_queue.add(snapshot)


@FIX.before(server.receiving)
def _write_when_idle(owner: types.ResponseGenerator, /, timeout: float | None = None) -> None:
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
