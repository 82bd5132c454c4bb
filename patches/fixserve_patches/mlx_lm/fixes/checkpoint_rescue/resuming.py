"""Finds the best state to start a request from, and plans the checkpoints that it will leave."""

from collections import deque
from functools import partial
from typing import Any

from fixserve import record
from fixserve.journal.reporting import report
from fixserve_patches.mlx_lm.adapter import cache_parts, server, types, upstream
from fixserve_patches.mlx_lm.adapter.checkpoint_size import CheckpointSize
from fixserve_patches.mlx_lm.adapter.peers import peers_of
from fixserve_patches.mlx_lm.adapter.state import model_state
from fixserve_patches.mlx_lm.adapter.store import Entry, checkpoints_in
from fixserve_patches.shared.checkpoints.plan import PIECE
from fixserve_patches.shared.checkpoints.recording import Recording
from fixserve_patches.shared.checkpoints.tokens import pack
from fixserve_patches.shared.checkpoints.turns import Turns

_FIX_ID = "mlx-lm.checkpoint-rescue"
# A cold chat may take one pass of the model for each `PIECE` tokens, and this many more.
_EXTRA_PASSES = 3


def size_of_checkpoints(provider: types.ModelProvider) -> CheckpointSize:
    """Return the size of the loaded model's checkpoints, which hold its draft's state too."""
    state = model_state(provider.model)
    if state.checkpoint_size is None:
        state.checkpoint_size = CheckpointSize(server.models_in(provider))
    return state.checkpoint_size


def resume_from_checkpoint(job: server.Job, entry: Entry) -> None:
    """Replace what was found with a checkpoint, if that holds more of the prompt."""
    checkpoints = checkpoints_in(job)
    prompt = pack(entry.tokens)
    # Each rank has its own budget, so they go back to a checkpoint that all still have.
    own_positions = checkpoints.positions(entry.model, prompt)
    positions_by_rank = _of_all_ranks(job, "its checkpoints", own_positions)
    position = max(set.intersection(*map(set, positions_by_rank)), default=0)
    found = checkpoints.nearest(entry.model, prompt, at_most=position)
    if found is None or position <= entry.held:
        return

    conversation = found[0]
    assert conversation.body is not None
    try:
        blank = upstream.new_cache(job.provider.model, job.provider.draft_model)
        checkpoint = conversation.checkpoints[position]
        cache = cache_parts.restore(blank, conversation.body, checkpoint, position)
    except Exception as error:
        cache = None
        checkpoints.discard(conversation)
        record(_FIX_ID, "retried", f"dropped a checkpoint that raised {type(error).__name__}")
    if not all(_of_all_ranks(job, "a restore", cache is not None)):
        return

    record(_FIX_ID, "repaired", f"resumed at token {position} in place of {entry.held}")
    report(source="checkpoint", saved=position - entry.held)
    entry.cache = cache
    entry.held = position
    job.is_resumed = True


def plan_checkpoints(job: server.Job, entry: Entry) -> Recording:
    """Return the recording of the checkpoints that the rest of the prompt is to leave."""
    prompt = pack(entry.tokens)
    turns = _turns_of(job)
    system_end = None
    if job.request.request_type == "chat":
        system_end = turns.system_end(prompt, job.request.messages, _template_options(job))
    recording = Recording(
        checkpoints_in(job),
        entry.model,
        prompt,
        entry.held,
        turns.boundaries(prompt),
        system_end,
        size_of_checkpoints(job.provider).after(len(entry.tokens)),
        pauses_before_last_token=True,
    )
    stops = list(recording.stops)
    if recording.is_cold and recording.start == 0:
        stops = _within_pass_limit(stops, len(entry.tokens))
    # All ranks must cut the prompt alike, so the first one's plan holds.
    recording.stops = deque(_of_all_ranks(job, "its stops", stops)[0])
    return recording


def _within_pass_limit(stops: list[int], prompt_length: int) -> list[int]:
    """Return a cold chat's stops, without the oldest one in its history if they are too many.

    mlx-lm reads a prompt's last token alone. If the template opens the reply's reasoning, the last
    stop lies a few tokens before that one, and those tokens take a further pass.
    """
    pass_ends = {*stops, prompt_length - 1, prompt_length}
    if len(pass_ends) <= prompt_length // PIECE + _EXTRA_PASSES or len(stops) < 3:
        return stops
    system_stop, _, *later_stops = stops
    return [system_stop, *later_stops]


def _template_options(job: server.Job) -> dict[str, object]:
    """Return the options that the server gives the chat template for this request."""
    return {
        "tools": job.request.tools,
        **job.provider.cli_args.chat_template_args,
        **(job.arguments.chat_template_kwargs or {}),
    }


def _turns_of(job: server.Job) -> Turns:
    state = job.model_state
    if state.turns is None:
        tokenizer = job.tokenizer
        render = partial(tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True)
        state.turns = Turns(render, partial(tokenizer.encode, add_special_tokens=False))
    return state.turns


def _of_all_ranks(job: server.Job, topic: str, value: object) -> list[Any]:
    """Return the value that each rank gives here, in the order of the ranks."""
    peers = peers_of(job.server)
    return peers.gather(topic, value) if peers else [value]
