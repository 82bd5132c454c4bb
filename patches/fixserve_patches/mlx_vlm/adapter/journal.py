"""Reports to the journal how a request fares in mlx-vlm's server."""

import time
from typing import Any

from fixserve.journal.facts import SLACK_TOKENS, prints_date
from fixserve.journal.reporting import report, working_on
from fixserve.records import Model, count_prompt_tokens, show_model
from fixserve_patches.mlx.markup import template_of
from fixserve_patches.mlx_vlm.adapter import eviction, generation, prefix_cache, server, upstream
from fixserve_patches.mlx_vlm.adapter.context import context_to_list
from fixserve_patches.shared.checkpoints.tokens import pack
from fixserve_patches.shared.recent_prompts import (
    loss_among,
    number_of,
    report_prompt,
    shared_with_others,
)


class Reply:
    """Reports the progress of the current request, which the server has just taken up."""

    def __init__(self) -> None:
        self._number = working_on.get()
        self._count = 0
        report(began=time.time())

    def note_token(self) -> None:
        self._count += 1
        if self._count == 1:
            report(self._number, first_token=time.time())

    def end(self, prompt: int, reused: int) -> None:
        """Report the end of a reply to `prompt` tokens, of which `reused` came from a cache."""
        count_prompt_tokens(reused=reused, computed=prompt - reused)
        report(self._number, prompt=prompt, computed=prompt - reused, generated=self._count)


def _report_prompt(result: Any, /, processor: object) -> None:
    if not working_on.get():
        return
    ids = result.get("input_ids")
    if ids is not None and len(ids) == 1:
        report_prompt(pack(ids[0].tolist()))
    template, _ = template_of(upstream.tokenizer_of(processor), processor)
    report(model=upstream.loaded_model() or "", prints_date=prints_date(template))
    if getattr(upstream.loaded_generator(), "apc_manager", None) is None:
        report(loss="disabled")


def _report_loss(result: Any, /, manager: Any, ids_list: list[int]) -> None:
    """Report why the prompt cache has found less than an earlier prompt had in common."""
    prompt = pack(ids_list)
    number = number_of(prompt)
    if not number:
        return
    shared = shared_with_others(prompt)
    if (result["prefix_len"] if result else 0) >= shared - SLACK_TOKENS:
        return
    loss = loss_among(eviction.stored_states(manager), prompt, shared)
    # The cache also keeps prompts apart by their images and their tenant.
    if loss == "checkpoint" or eviction.has_evicted(manager):
        report(number, loss=loss)


def _show_model(result: object, /) -> None:
    show_model(_loaded_model)


def _loaded_model() -> Model | None:
    name = upstream.loaded_model()
    return Model(name, context_to_list(name)) if name else None


def _report_prefill(result: object, batch: Any, /) -> None:
    """Report how far each prompt has been read. Only the prompt cache knows each row's prompt."""
    if not hasattr(batch, "_row_real_tokens_processed"):
        return
    lookups = getattr(batch, "_apc_meta", None) or ()
    for row, lookup in enumerate(lookups):
        if not lookup:
            continue
        if number := number_of(pack(lookup["full_input_ids"])):
            report(number, read=int(batch._row_real_tokens_processed(row)))


WRAPS = (
    server.getting_model(_show_model),
    generation.preparing_inputs(_report_prompt),
    prefix_cache.looking_up(_report_loss),
    generation.prefilling(_report_prefill),
)
