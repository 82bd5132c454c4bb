"""Requests and caches take memory without limit, which on a Mac can end in a kernel panic.

Keeps weights, requests and caches within one budget: caches go to disk, prefill steps shrink, and
requests wait. One that can never fit gets 400. --prompt-cache-bytes holds on every path.
"""

import sys
import time
from typing import Any

from fixserve import Changes, ModuleFix, Proceed, attached, current_exchange, set_note
from fixserve.errors import ClientLeftError, NoRoomYetError
from fixserve_patches.features.disk.backlog import BACKLOG
from fixserve_patches.features.memory.admission import Admission
from fixserve_patches.features.mlx.adapter.core import BatchStep, generated_in
from fixserve_patches.features.mlx.cache_arrays import arrays_in
from fixserve_patches.features.mlx.memory_costs import admission_for
from fixserve_patches.mlx_lm.adapter import generation, rows, server, store, types, upstream

_REPORTS = (upstream.issue(883), upstream.issue(1118))
FIX = ModuleFix(
    __name__,
    links=_REPORTS,
    requires=("mlx-lm.graceful-decode",),
    seams=store.COUNTING,
    wraps=[server.with_job],
)

_DEFAULT_PREFILL_STEP = 2048
_GLANCE_SECONDS = 0.02
_NOT_FOR_RANKS = "Off, as the ranks of a model would have to agree on each step."


@FIX.at(server.loading)
def _measure(result: object, provider: types.ModelProvider, /) -> None:
    def make() -> Admission | None:
        if provider.is_distributed:
            set_note(FIX.id, _NOT_FOR_RANKS)
            return None
        models = [model for model in (provider.model, provider.draft_model) if model is not None]
        bits = getattr(provider.cli_args, "kv_bits", None)
        return admission_for(FIX.id, models, models, upstream.new_cache, bits)

    attached(provider.model, "admission", make)


def _admission_of(job: server.Job | None) -> Admission | None:
    return getattr(job.provider.model, "fixserve_admission", None) if job else None


def _usual_step(job: server.Job) -> int:
    return getattr(job.provider.cli_args, "prefill_step_size", _DEFAULT_PREFILL_STEP)


@FIX.at(server.submitting)
def _wait_for_room(
    proceed: Proceed[object],
    owner: types.ResponseGenerator,
    /,
    generation_args: types.GenerationArguments,
) -> object:
    if (exchange := current_exchange()) is None or owner.model_provider.is_distributed:
        return proceed()
    attached(generation_args, "exchange", lambda: exchange)
    while True:
        try:
            return proceed()
        except NoRoomYetError as error:
            while not error.may_go_on():
                if exchange.has_left():
                    raise ClientLeftError from None
                time.sleep(_GLANCE_SECONDS)


@FIX.at(server.tokenized)
def _admit(job: server.Job) -> None:
    exchange = getattr(job.arguments, "fixserve_exchange", None)
    if exchange and (admission := _admission_of(job)):
        job.arguments.max_tokens = admission.enter(
            exchange, len(job.prompt), job.arguments.max_tokens
        )


def _make_room(job: server.Job, coming: int = 0) -> bool:
    """Returns whether a cache of `coming` bytes can be kept."""
    admission, limit = _admission_of(job), store.byte_limit(job)
    if job.provider.is_distributed or (admission is None and limit is None):
        return True
    room = admission.room_for_caches(_usual_step(job)) if admission else sys.maxsize
    own, checkpoints = job.server.prompt_cache, store.checkpoints_in(job)
    if store.bytes_in(own) + checkpoints.nbytes + coming + BACKLOG.nbytes > room:
        BACKLOG.write()
    checkpoints.limit_to(room)
    room = min(room - (held := checkpoints.nbytes), sys.maxsize if limit is None else limit)
    store.trim(own, room - coming if coming <= room else room)
    if admission:
        admission.report(store.bytes_in(own) + held + coming * (coming <= room))
    return coming <= room


@FIX.at(store.searching)
def _search(entry: store.Entry, search: store.Search, tokens: list[int]) -> None:
    search(tokens)
    if entry.job:
        _make_room(entry.job)


@FIX.at(store.storing)
def _may_store(entry: store.Entry) -> bool:
    if entry.job is None or (given := entry.cache) is None:
        return True
    size, admission = sum(array.nbytes for array in arrays_in(given)), _admission_of(entry.job)
    if admission and size > admission.budget // 50:
        # The server's loop would hold on to this list until another request ends.
        entry.cache = [*given]
        given.clear()
    return _make_room(entry.job, size)


def _limit_step(generator: types.BatchGenerator) -> None:
    if (job := server.current_job()) and (admission := _admission_of(job)):
        generator.prefill_step_size = admission.step_size(generator.prefill_step_size)


@FIX.at(rows.entering)
def _enter(row: rows.Row) -> None:
    _limit_step(row.generator)


@FIX.at(generation.advancing)
def _next(proceed: Proceed[BatchStep], generator: types.BatchGenerator, /) -> object:
    if (job := server.current_job()) is None or (admission := _admission_of(job)) is None:
        return proceed()
    _limit_step(generator)
    step = proceed()
    has_read_prompts = isinstance(step, tuple) and step[0]
    if admission.has_grown(len(generated_in(step))) or has_read_prompts:
        _make_room(job)
    return step


@FIX.at(*generation.ALONE)
def _generate(**options: Any) -> Changes:
    if (job := server.current_job()) is None or (admission := _admission_of(job)) is None:
        return None
    usual = options.get("prefill_step_size", _usual_step(job))
    return {"prefill_step_size": step} if (step := admission.step_size(usual)) < usual else None
