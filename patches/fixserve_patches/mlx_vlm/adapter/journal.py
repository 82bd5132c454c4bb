"""Tells the journal how a request fares in mlx-vlm's server."""

import time
from typing import Any

from fixserve.journal.reporting import report, working_on
from fixserve.records import count_prompt_tokens
from fixserve_patches.mlx_vlm.adapter import generation
from fixserve_patches.shared.checkpoints.tokens import pack
from fixserve_patches.shared.recent_prompts import number_of, tell_prompt


class Reply:
    """Of the current request, which the server has just taken up."""

    def __init__(self) -> None:
        self._number, self._count = working_on.get(), 0
        report(began=time.time())

    def note_token(self) -> None:
        self._count += 1
        if self._count == 1:
            report(self._number, first_token=time.time())

    def end(self, prompt: int, reused: int) -> None:
        count_prompt_tokens(reused=reused, computed=prompt - reused)
        report(self._number, prompt=prompt, computed=prompt - reused, generated=self._count)


def _prepared(result: Any, /) -> None:
    if working_on.get() and (ids := result.get("input_ids")) is not None and len(ids) == 1:
        tell_prompt(ids[0].tolist())


def _read_more(result: object, batch: Any, /) -> None:
    """Only the prompt cache knows which row has which prompt."""
    can_tell = hasattr(batch, "_row_real_tokens_processed")
    for row, known in enumerate(getattr(batch, "_apc_meta", None) or () if can_tell else ()):
        if known and (number := number_of(pack(known["full_input_ids"]))):
            report(number, read=int(batch._row_real_tokens_processed(row)))


WRAPS = (generation.preparing_inputs(_prepared), generation.prefilling(_read_more))
