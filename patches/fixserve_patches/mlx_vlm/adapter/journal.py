"""Reports to the journal how a request fares in mlx-vlm's server."""

import time
from typing import Any

from fixserve.journal.reporting import report, working_on
from fixserve.records import count_prompt_tokens
from fixserve_patches.mlx_vlm.adapter import generation
from fixserve_patches.shared.checkpoints.tokens import pack
from fixserve_patches.shared.recent_prompts import number_of, report_prompt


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


def _report_prompt(result: Any, /) -> None:
    if not working_on.get():
        return
    ids = result.get("input_ids")
    if ids is not None and len(ids) == 1:
        report_prompt(ids[0].tolist())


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


WRAPS = (generation.preparing_inputs(_report_prompt), generation.prefilling(_report_prefill))
