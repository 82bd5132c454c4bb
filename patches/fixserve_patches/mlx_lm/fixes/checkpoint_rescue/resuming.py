"""Finds the best state to start a request from, and plans the checkpoints that it will leave."""

from collections import deque
from functools import partial
from typing import Any

from fixserve import attached, record
from fixserve.journal.reporting import report
from fixserve_patches.mlx.adapter.core import Cache, Tokenizer
from fixserve_patches.mlx_lm.adapter import cache_parts, server, upstream
from fixserve_patches.mlx_lm.adapter.peers import peers_of
from fixserve_patches.mlx_lm.adapter.store import Entry, checkpoints_in
from fixserve_patches.mlx_lm.fixes.checkpoint_rescue.sizes import size_of_checkpoints
from fixserve_patches.shared.checkpoints.recording import Recording
from fixserve_patches.shared.checkpoints.store import CheckpointStore
from fixserve_patches.shared.checkpoints.tokens import pack
from fixserve_patches.shared.checkpoints.turns import Turns

ID = "mlx-lm.checkpoint-rescue"


def resume(job: server.Job, entry: Entry) -> None:
    """Keep upstream's hit, or take a checkpoint if that is nearer."""
    flags, prompt = job.provider.cli_args, pack(entry.tokens)
    store = checkpoints_in(job)
    if restored := _restore(job, store, entry, prompt):
        record(ID, "repaired", f"resumed at token {restored[1]} in place of {entry.held}")
        report(source="checkpoint")
        (entry.cache, entry.held), job.is_resumed = restored, True
    turns, system_end = attached(job.tokenizer, "turns", lambda: _turns(job.tokenizer)), None
    if job.request.request_type == "chat":
        options = {"tools": job.request.tools, **flags.chat_template_args}
        options |= job.arguments.chat_template_kwargs or {}
        system_end = turns.system_end(prompt, job.request.messages, options)
    places = (turns.boundaries(prompt), system_end)
    size = size_of_checkpoints(job.provider).after(len(entry.tokens))
    job.recording = recording = Recording(
        store, entry.model, prompt, entry.held, *places, size, pauses_before_last_token=True
    )
    recording.stops = deque(_of_all_ranks(job, "its stops", [*recording.stops])[0])


def _restore(
    job: server.Job, store: CheckpointStore, entry: Entry, prompt: bytes
) -> tuple[Cache, int] | None:
    """Each rank has its own budget, so they go back to a checkpoint that all still have."""
    held = _of_all_ranks(job, "its checkpoints", store.positions(entry.model, prompt))
    position = max(set.intersection(*map(set, held)), default=0)
    found = store.nearest(entry.model, prompt, at_most=position)
    if found is None or position <= entry.held:
        return None
    conversation, cache = found[0], None
    assert conversation.body is not None
    try:
        blank = upstream.new_cache(job.provider.model, job.provider.draft_model)
        checkpoint = conversation.checkpoints[position]
        cache = cache_parts.restore(blank, conversation.body, checkpoint, position)
    except Exception as error:
        store.discard(conversation)
        record(ID, "retried", f"dropped a checkpoint that raised {type(error).__name__}")
    all_restored = all(_of_all_ranks(job, "a restore", cache is not None))
    return (cache, position) if cache is not None and all_restored else None


def _of_all_ranks(job: server.Job, topic: str, value: object) -> list[Any]:
    return peers.gather(topic, value) if (peers := peers_of(job.server)) else [value]


def _turns(tokenizer: Tokenizer) -> Turns:
    render = partial(tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True)
    return Turns(render, partial(tokenizer.encode, add_special_tokens=False))
