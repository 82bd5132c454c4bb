"""After a restart, a crash or a change of model, every prompt is read again.

Writes the context's rows and checkpoints to disk while the server is idle, and resumes from there
where that is quicker than computing.
"""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

from fixserve import ModuleFix, Proceed, current_exchange, set_note
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.context_state import CONTEXT_STATE, memory_of, start_over
from fixserve_patches.llama_cpp.adapter.rows import ROWS
from fixserve_patches.llama_cpp.adapter.upstream import Llama
from fixserve_patches.llama_cpp.fixes.disk_cache.context_cache import ContextCache
from fixserve_patches.llama_cpp.state import PROCESS, loaded_model_of
from fixserve_patches.shared import uvicorn_exit
from fixserve_patches.shared.checkpoints.tokens import pack
from fixserve_patches.shared.disk import folder
from fixserve_patches.shared.disk.identity import fingerprint, model_files
from fixserve_patches.shared.disk.process import open_cache_files


def _close_all() -> None:
    for disk_cache in list(PROCESS.open_disk_caches):
        disk_cache.close()


FIX = ModuleFix(
    __name__,
    serving=True,
    setting="disk_cache_bytes",
    notice=folder.notice,
    requires=("llama-cpp.checkpoint-rescue",),
    seams=(*CONTEXT_STATE, *ROWS),
    wraps=[uvicorn_exit.at_exit(_close_all)],
)

# Any other argument of `Llama` may change a state.
_HARMLESS_ARGUMENTS = frozenset(
    {
        "chat_format",
        "chat_handler",
        "draft_model",
        "last_n_tokens_size",
        "n_threads",
        "n_threads_batch",
        "numa",
        "seed",
        "tokenizer",
        "use_mlock",
        "use_mmap",
        "verbose",
    }
)


def _checkpoints_in_memory(llama: Llama, tokens: bytes) -> dict[int, bytes]:
    switcher = loaded_model_of(llama).switcher
    return switcher.checkpoints_for(tokens) if switcher else {}


@FIX.after(upstream.loading)
def _open(result: None, llama: Llama, /, **given: Any) -> None:
    if upstream.sees_images(llama) or given.get("embedding"):
        set_note(FIX.id, "Off for a model that reads images or embeds.")
        return
    set_note(FIX.id, "")
    if upstream.context_of(llama).memory is None:
        return
    files = [*model_files(llama.model_path), *model_files(llama.lora_path)]
    settings = [(name, given[name]) for name in sorted(given.keys() - _HARMLESS_ARGUMENTS)]
    identity = (upstream.engine(), fingerprint(files), settings)
    cache_files = open_cache_files(FIX.id, llama.model_path, identity)
    disk_cache = ContextCache(llama, cache_files, PROCESS.pauses, _checkpoints_in_memory)
    loaded_model_of(llama).disk_cache = disk_cache
    PROCESS.open_disk_caches.add(disk_cache)


@FIX.around(upstream.completing)
def _complete(
    proceed: Proceed[Any], llama: Llama, /, echo: bool = False, logprobs: int | None = None
) -> Iterator[object]:
    disk_cache = loaded_model_of(llama).disk_cache
    if disk_cache is None:
        yield from proceed()
        return
    disk_cache.wants_scores = bool(echo) and logprobs is not None
    exchange = current_exchange()
    with PROCESS.pauses.request():
        disk_cache.admit(may_be_saved=exchange is not None and exchange.may_be_saved)
        yield from _under_the_lock(proceed(), llama, disk_cache)


def _under_the_lock(
    reply: Generator[object, None, None], llama: Llama, disk_cache: ContextCache
) -> Iterator[object]:
    """Yield the chunks of a reply, and hold the disk cache's lock while each is made."""
    with closing(reply) as chunks:
        while True:
            with disk_cache.lock:
                try:
                    chunk = next(chunks, None)
                finally:
                    disk_cache.note_use()
                if chunk is None:
                    return
                disk_cache.note_reply(llama)
            yield chunk


@FIX.around(upstream.generating)
def _generate(
    proceed: Proceed[Any], llama: Llama, /, tokens: Sequence[int], reset: bool = True
) -> Iterator[object]:
    disk_cache = loaded_model_of(llama).disk_cache
    if disk_cache and len(tokens) and reset:
        prompt = pack(tokens)
        disk_cache.begin(prompt)
        # For any other model, checkpoint-rescue chooses the moment.
        if not memory_of(llama).needs_checkpoints:
            _resume(llama, prompt)
    yield from proceed()


@FIX.at(upstream.resuming)
def _resume(llama: Llama, prompt: bytes) -> None:
    model = loaded_model_of(llama)
    disk_cache = model.disk_cache
    if disk_cache is None:
        return
    disk_cache.restore(llama, prompt, model.free_bytes)
    if disk_cache.wants_scores and disk_cache.scores_are_stale:
        start_over(llama)
        disk_cache.scores_are_stale = False


@FIX.around(upstream.evaluating)
def _time_the_prefill(proceed: Proceed[None], llama: Llama, /, tokens: Sequence[int]) -> None:
    began = time.monotonic()
    proceed()
    if disk_cache := loaded_model_of(llama).disk_cache:
        disk_cache.cache_files.read_cost.note_computed(len(tokens), time.monotonic() - began)


@FIX.before(upstream.LLAMA.function("close"))
def _close(llama: Llama, /) -> None:
    model = loaded_model_of(llama)
    if disk_cache := model.disk_cache:
        model.disk_cache = None
        PROCESS.open_disk_caches.discard(disk_cache)
        disk_cache.close()
