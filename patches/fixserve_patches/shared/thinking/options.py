"""Reads what a chat asks of the model's thinking, in any of the spellings that clients use."""

from dataclasses import dataclass
from typing import Any

from fixserve.protocol.paths import Body, Path, at

# These are the fields of a chat that say nothing else.
THINKING_FIELDS = (
    *("enable_thinking", "thinking", "reasoning", "reasoning_effort"),
    *("thinking_budget", "thinking_budget_tokens", "reasoning_budget_tokens"),
)
# A chat with this field thinks if its template does by default, even on a server that would not.
AS_THE_TEMPLATE_DOES = "fixserve_think_as_the_template_does"
# In each list, the first place that has a value counts.
_SWITCHES: list[Path] = [
    ("chat_template_kwargs", "enable_thinking"),
    ("enable_thinking",),
    ("thinking", "type"),
    ("thinking",),
    ("reasoning", "enabled"),
    ("reasoning",),
]
_EFFORTS: list[Path] = [("reasoning_effort",), ("reasoning", "effort"), ("reasoning",)]
_BUDGETS: list[Path] = [
    ("reasoning_budget_tokens",),
    ("thinking_budget_tokens",),
    ("thinking_budget",),
    ("thinking", "budget_tokens"),
    ("reasoning", "max_tokens"),
]
_SWITCH_WORDS = {"enabled": True, "adaptive": True, "between_tools": False, "disabled": False}
_NO_EFFORT = ("none", "off", "disabled", "false", "0")
_ANY_EFFORT = ("", "auto", "default")


@dataclass(frozen=True)
class ThinkingOptions:
    """Says whether the model is to think, how hard, and for how many tokens at most.

    None leaves that to the server and the template.
    """

    is_on: bool | None = None
    effort: str | None = None
    budget: int | None = None

    def __bool__(self) -> bool:
        return self != ThinkingOptions()


def thinking_options_of(chat: Body) -> ThinkingOptions:
    """Return a chat's options. An effort turns thinking on, unless a switch turns it off."""
    is_on = _switch_in(chat)
    effort = _effort_in(chat)
    if effort in _NO_EFFORT:
        return ThinkingOptions(is_on=bool(is_on))
    if is_on is False:
        return ThinkingOptions(is_on=False)
    return ThinkingOptions(True if effort else is_on, effort, _budget_in(chat))


def _values_at(chat: Body, places: list[Path]) -> list[Any]:
    return [at(chat, place) for place in places]


def _switch_in(chat: Body) -> bool | None:
    for value in _values_at(chat, _SWITCHES):
        if isinstance(value, bool):
            return value
        if isinstance(value, str) and value in _SWITCH_WORDS:
            return _SWITCH_WORDS[value]
    return None


def _effort_in(chat: Body) -> str | None:
    texts = (value for value in _values_at(chat, _EFFORTS) if isinstance(value, str))
    efforts = (text.strip().lower() for text in texts)
    return next((effort for effort in efforts if effort not in _ANY_EFFORT), None)


def _budget_in(chat: Body) -> int | None:
    """Return the budget, unless the reply's own limit leaves no token for an answer after it."""
    numbers = (value for value in _values_at(chat, _BUDGETS) if type(value) is int)
    budget = next(numbers, -1)
    limit = chat.get("max_completion_tokens") or chat.get("max_tokens")
    is_beyond_the_limit = type(limit) is int and 0 < limit <= budget + 1
    return None if budget < 0 or is_beyond_the_limit else budget
