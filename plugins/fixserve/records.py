"""Counts and logs what the fixes do."""

import logging
import threading
import traceback
from collections import Counter
from typing import Literal

from fixserve.errors import RequestError
from fixserve.journal.reporting import report

Action = Literal["repaired", "retried", "refused", "warned"]

logger = logging.getLogger("fixserve")

_lock = threading.Lock()
_actions: Counter[tuple[str, str]] = Counter()
_prompt_tokens = {"reused": 0, "computed": 0}
_sizes: dict[str, dict[str, int]] = {"checkpoint": {}, "disk": {}, "memory": {}}
_notes: dict[str, str] = {}
_said: set[tuple[str, str]] = set()


def record(fix_id: str, action: Action, detail: str, *, once: bool = False) -> None:
    """Count an action of a fix and log `detail`, which must hold no prompt text.

    With `once`, the same detail is counted every time and logged the first time.
    """
    report(fix=fix_id)
    with _lock:
        _actions[fix_id, action] += 1
        if once:
            if (fix_id, detail) in _said:
                return
            _said.add((fix_id, detail))
    level = logging.INFO if action == "repaired" else logging.WARNING
    logger.log(level, "fixserve: %s %s: %s", fix_id, action, detail)


def set_note(fix_id: str, note: str) -> None:
    """Tell the status what a fix has turned off for the loaded model, and why. "" is nothing."""
    with _lock:
        changed, _notes[fix_id] = _notes.get(fix_id) != note, note
    if note and changed:
        record(fix_id, "warned", note)


def note_of(fix_id: str) -> str:
    return _notes.get(fix_id, "")


def refusal(fix_id: str, param: str, message: str, *, code: str = "invalid_value") -> RequestError:
    """Record that a fix refuses a request, and return the error to raise."""
    record(fix_id, "refused", f"bad {param}")
    return RequestError(param, message, code=code)


def log_failure(activity: str, error: BaseException) -> None:
    """Log where an exception arose. Its message may quote the prompt, so that is for debugging."""
    frames = "".join(traceback.format_tb(error.__traceback__, limit=-4)).rstrip()
    logger.warning("fixserve: %s while %s, at:\n%s", type(error).__name__, activity, frames)
    logger.debug("fixserve: its message: %s", error)


def count_prompt_tokens(*, reused: int, computed: int) -> None:
    with _lock:
        _prompt_tokens["reused"] += reused
        _prompt_tokens["computed"] += computed


def actions_of(fix_id: str) -> dict[str, int]:
    with _lock:
        return {action: count for (owner, action), count in _actions.items() if owner == fix_id}


def prompt_tokens() -> dict[str, int]:
    with _lock:
        return dict(_prompt_tokens)


def set_bytes(kind: Literal["checkpoint", "disk", "memory"], *, held: int, budget: int) -> None:
    with _lock:
        _sizes[kind] = {"held": held, "budget": budget}


def sizes() -> dict[str, dict[str, int]]:
    with _lock:
        return {f"{kind}_bytes": dict(size) for kind, size in _sizes.items()}


def set_checkpoint_bytes(*, held: int, budget: int) -> None:
    set_bytes("checkpoint", held=held, budget=budget)


def checkpoint_bytes() -> dict[str, int]:
    return sizes()["checkpoint_bytes"]
