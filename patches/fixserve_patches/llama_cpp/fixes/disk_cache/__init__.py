"""After a restart, a crash or a change of model, every prompt is read again.

Writes the context's rows and checkpoints to disk while the server is idle, and resumes from there
where that is quicker than computing.
"""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any
from weakref import WeakSet

from fixserve import ModuleFix, Proceed, current_exchange, set_note
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.contents import CONTENTS
from fixserve_patches.llama_cpp.adapter.memory import Memory, start_over
from fixserve_patches.llama_cpp.adapter.upstream import Llama
from fixserve_patches.llama_cpp.fixes.disk_cache.context_cache import PAUSES, ContextCache
from fixserve_patches.shared import uvicorn_exit
from fixserve_patches.shared.checkpoints.tokens import common_length, pack
from fixserve_patches.shared.disk import folder
from fixserve_patches.shared.disk.identity import fingerprint, model_files
from fixserve_patches.shared.disk.process import open_cache_files

_keepers = WeakSet[ContextCache]()


def _close_all() -> None:
    for context_cache in [*_keepers]:
        context_cache.close()


FIX = ModuleFix(
    __name__,
    serving=True,
    setting="disk_cache_bytes",
    notice=folder.notice,
    requires=("llama-cpp.checkpoint-rescue",),
    seams=CONTENTS,
    wraps=[uvicorn_exit.at_exit(_close_all)],
)

# Any other argument of `Llama` may change a state.
_HARMLESS = {"n_threads", "n_threads_batch", "seed", "verbose", "use_mmap", "use_mlock", "numa"}
_HARMLESS |= {"chat_handler", "chat_format", "draft_model", "tokenizer", "last_n_tokens_size"}


def _keeper_of(llama: Llama) -> ContextCache | None:
    return getattr(llama, "fixserve_keeper", None)


@FIX.after(upstream.loading)
def _open_shelf(result: None, llama: Llama, /, **given: Any) -> None:
    is_possible = not (upstream.sees_images(llama) or given.get("embedding"))
    set_note(FIX.id, "" if is_possible else "Off for a model that reads images or embeds.")
    if is_possible and upstream.context_of(llama).memory is not None:
        files = [*model_files(llama.model_path), *model_files(llama.lora_path)]
        settings = sorted(item for item in given.items() if item[0] not in _HARMLESS)
        identity = (upstream.engine(), fingerprint(files), settings)
        context_cache = ContextCache(llama, open_cache_files(FIX.id, llama.model_path, identity))
        vars(llama)["fixserve_keeper"] = context_cache
        _keepers.add(context_cache)


@FIX.around(upstream.completing)
def _complete(proceed: Proceed[Any], llama: Llama, /, **options: object) -> Iterator[object]:
    if (context_cache := _keeper_of(llama)) is None:
        yield from proceed()
        return
    context_cache.wants_scores = bool(options.get("echo")) and options.get("logprobs") is not None
    exchange = current_exchange()
    with PAUSES.request():
        context_cache.admit(may_be_saved=exchange is not None and exchange.may_be_saved)
        yield from _under_the_lock(proceed(), llama, context_cache)


def _under_the_lock(
    reply: Generator[object, None, None], llama: Llama, context_cache: ContextCache
) -> Iterator[object]:
    """Yield the chunks of a reply, and hold the keeper's lock while each is made."""
    with closing(reply) as chunks:
        while True:
            with context_cache.lock:
                try:
                    chunk = next(chunks, None)
                finally:
                    context_cache.note_use()
                if chunk is None:
                    return
                context_cache.note_reply(llama)
            yield chunk


@FIX.around(upstream.generating)
def _generate(
    proceed: Proceed[Any], llama: Llama, /, tokens: Sequence[int], reset: bool = True
) -> Iterator[object]:
    if (context_cache := _keeper_of(llama)) and len(tokens) and reset:
        context_cache.begin(prompt := pack(tokens))
        if not Memory.of(llama).needs_checkpoints:
            _resume(llama, prompt)
    yield from proceed()


@FIX.at(upstream.resuming)
def _resume(llama: Llama, prompt: bytes) -> None:
    if context_cache := _keeper_of(llama):
        context_cache.restore(llama, prompt, common_length(upstream.packed_tokens(llama), prompt))
        if (
            context_cache.wants_scores and context_cache.scores_are_stale
        ):  # they are kept for the context alone
            start_over(llama)
            context_cache.scores_are_stale = False


@FIX.around(upstream.evaluating)
def _time(proceed: Proceed[None], llama: Llama, /, tokens: Sequence[int]) -> None:
    began = time.monotonic()
    proceed()
    if context_cache := _keeper_of(llama):
        context_cache.cache_files.read_cost.note_computed(len(tokens), time.monotonic() - began)


@FIX.before(upstream.LLAMA.function("close"))
def _close(llama: Llama, /) -> None:
    if context_cache := vars(llama).pop("fixserve_keeper", None):
        _keepers.discard(context_cache)
        context_cache.close()
