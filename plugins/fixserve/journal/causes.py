"""Words the reasons for which a request has missed the prompt cache."""

from dataclasses import dataclass

from fixserve.journal.prompts import Change

_LOSSES = {
    "restart": "the server has restarted since",
    "model": "another model was used in between",
    "off": "the request has turned the cache off",
    "evicted": "evicted for memory",
}


@dataclass(frozen=True)
class Miss:
    """Says why a prompt was computed again. `token` counts the tokens before that place."""

    kind: str
    cause: str
    turn: int | None = None
    character: int | None = None
    token: int | None = None


def changed_by_client(change: Change, reused: int) -> Miss:
    """Return the miss of a prompt that does not continue an earlier one."""
    return Miss(change.kind, change.description, change.turn, change.character, reused)


def lost_by_server(interruption: str, reused: int) -> Miss:
    """Return the miss of a prompt whose tokens the server has had, and no longer has."""
    kind = interruption or "evicted"
    return Miss(kind, _LOSSES[kind], token=reused)


def rewritten_by_template(change: Change, shared: int) -> Miss:
    """Return the miss of a prompt whose earlier messages have become other tokens."""
    if change.turn:
        cause = f"the template dropped the reasoning of turn {change.turn}"
        return Miss("reasoning", cause, change.turn, token=shared)
    cause = f"the template wrote the same messages otherwise from token {shared + 1}"
    return Miss("template", cause, token=shared)
