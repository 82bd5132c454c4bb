"""Counts and logs what the fixes do, for the status of this process."""

import logging
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from fixserve.errors import RequestError
from fixserve.journal.reporting import report

Action = Literal["repaired", "retried", "refused", "warned", "restarted"]
StorageKind = Literal["checkpoint", "disk", "memory"]

logger = logging.getLogger("fixserve")

_STORAGE_KINDS: tuple[StorageKind, ...] = ("checkpoint", "disk", "memory")


class Default(NamedTuple):
    """The value of a sampling parameter for a request that gives none, and who has chosen it."""

    value: float
    source: Literal["flag", "model", "server"]


class Model(NamedTuple):
    """The model that is loaded, and the most tokens that a request to it may have."""

    id: str
    context_length: int | None


@dataclass
class _Records:
    """Holds all that this process has recorded.

    `actions` counts by fix id and action, and `details` has the latest of each. `logged` holds the
    fix id and detail of each line that is to be logged only once.
    """

    # The garbage collector may end a reply that a program has dropped, while this is held.
    lock: threading.RLock = field(default_factory=threading.RLock)
    actions: Counter[tuple[str, Action]] = field(default_factory=Counter)
    details: dict[tuple[str, Action], str] = field(default_factory=dict)
    find_model: Callable[[], Model | None] = lambda: None
    logged: set[tuple[str, str]] = field(default_factory=set)
    notes: dict[str, str] = field(default_factory=dict)
    sizes: dict[StorageKind, dict[str, int]] = field(default_factory=dict)
    sampling: Mapping[str, Default] = field(default_factory=dict)
    reused_tokens: int = 0
    computed_tokens: int = 0


_process = _Records()


def record(fix_id: str, action: Action, detail: str, *, once: bool = False) -> None:
    """Count an action of a fix and log `detail`, which must hold no prompt text.

    With `once`, the same detail is counted every time and logged the first time.
    """
    report(fix=fix_id)
    with _process.lock:
        _process.actions[fix_id, action] += 1
        _process.details[fix_id, action] = detail
        if once:
            if (fix_id, detail) in _process.logged:
                return
            _process.logged.add((fix_id, detail))
    level = logging.INFO if action == "repaired" else logging.WARNING
    logger.log(level, "fixserve: %s %s: %s", fix_id, action, detail)


def actions_of(fix_id: str) -> dict[str, int]:
    """Return how often a fix has taken each action."""
    with _process.lock:
        counts = _process.actions.items()
        return {action: count for (owner, action), count in counts if owner == fix_id}


def details_of(fix_id: str) -> dict[str, str]:
    """Return what a fix did the last time that it took each action."""
    with _process.lock:
        details = _process.details.items()
        return {action: detail for (owner, action), detail in details if owner == fix_id}


def refusal(fix_id: str, param: str, message: str, *, code: str = "invalid_value") -> RequestError:
    """Record that a fix refuses a request, and return the error to raise."""
    record(fix_id, "refused", f"bad {param}")
    return RequestError(param, message, code=code)


def set_note(fix_id: str, note: str) -> None:
    """Show in the status what a fix has turned off for the loaded model, and why.

    An empty note clears the earlier one.
    """
    with _process.lock:
        has_changed = _process.notes.get(fix_id) != note
        _process.notes[fix_id] = note
    if note and has_changed:
        record(fix_id, "warned", note)


def note_of(fix_id: str) -> str:
    return _process.notes.get(fix_id, "")


def log_failure(activity: str, error: BaseException) -> None:
    """Log where an exception arose. Its message may quote the prompt, so that is for debugging."""
    frames = "".join(traceback.format_tb(error.__traceback__, limit=-4)).rstrip()
    logger.warning("fixserve: %s while %s, at:\n%s", type(error).__name__, activity, frames)
    logger.debug("fixserve: its message: %s", error)


def count_prompt_tokens(*, reused: int, computed: int) -> None:
    with _process.lock:
        _process.reused_tokens += reused
        _process.computed_tokens += computed


def prompt_tokens() -> dict[str, int]:
    with _process.lock:
        return {"reused": _process.reused_tokens, "computed": _process.computed_tokens}


def show_model(find: Callable[[], Model | None]) -> None:
    """Have the status ask `find` for the loaded model. It must not wait for anything."""
    _process.find_model = find


def loaded_model() -> dict[str, Any] | None:
    """Return the status's entry for the loaded model, or None if none is known to be loaded."""
    model = _process.find_model()
    return model._asdict() if model else None


def set_sampling(defaults: Mapping[str, Default]) -> None:
    """Show in the status how the loaded model samples for a request that does not say."""
    _process.sampling = defaults


def sampling() -> dict[str, dict[str, Any]]:
    """Return the status's entry for each sampling parameter."""
    return {name: default._asdict() for name, default in _process.sampling.items()}


def set_bytes(kind: StorageKind, *, held: int, budget: int) -> None:
    """Show in the status how many bytes of a budget are in use."""
    with _process.lock:
        _process.sizes[kind] = {"held": held, "budget": budget}


def set_checkpoint_bytes(*, held: int, budget: int) -> None:
    set_bytes("checkpoint", held=held, budget=budget)


def sizes() -> dict[str, dict[str, int]]:
    """Return the status's entry for each budget. One that was never set is empty."""
    with _process.lock:
        return {f"{kind}_bytes": dict(_process.sizes.get(kind, {})) for kind in _STORAGE_KINDS}
