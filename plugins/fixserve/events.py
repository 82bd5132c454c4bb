"""Counts and logs what the fixes do."""

import logging
import threading
from collections import Counter
from typing import Literal

Action = Literal["repaired", "retried", "refused", "warned"]

logger = logging.getLogger("fixserve")

_lock = threading.Lock()
_actions: Counter[tuple[str, str]] = Counter()
_prompt_tokens = {"reused": 0, "computed": 0}
_checkpoint_bytes: dict[str, int] = {}
_said: set[tuple[str, str]] = set()


def record(fix_id: str, action: Action, detail: str, *, once: bool = False) -> None:
    """Count an action of a fix and log `detail`, which must hold no prompt text.

    With `once`, the same detail is counted every time and logged the first time.
    """
    with _lock:
        _actions[fix_id, action] += 1
        if once:
            if (fix_id, detail) in _said:
                return
            _said.add((fix_id, detail))
    level = logging.INFO if action == "repaired" else logging.WARNING
    logger.log(level, "fixserve: %s %s: %s", fix_id, action, detail)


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


def set_checkpoint_bytes(*, held: int, budget: int) -> None:
    with _lock:
        _checkpoint_bytes.update(held=held, budget=budget)


def checkpoint_bytes() -> dict[str, int]:
    with _lock:
        return dict(_checkpoint_bytes)
