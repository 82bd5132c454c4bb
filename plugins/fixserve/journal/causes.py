"""Words the reasons for which a request has missed the prompt cache, and what helps."""

from dataclasses import dataclass

from fixserve.journal.prompts import Change

_KEEP_ON_DISK = "The disk cache keeps a prompt through that. Give it room with --disk-cache-bytes."
_REMEDIES = {
    "new": "",
    "system": "Move what changes, such as a clock, to the end of the chat.",
    "prompt": "Move what changes, such as a clock, to the end of the prompt.",
    "tool order": "Have the client send its tools in one order.",
    "tools": "Keep the list of tools fixed for a conversation.",
    "options": "Keep chat_template_kwargs and the reasoning effort fixed for a conversation.",
    "message": "After an edit, nothing helps. Otherwise have the client send messages unchanged.",
    "history": "After a compaction, nothing helps. Otherwise have the client send all turns back.",
    "reasoning": "Pause before you write again, so that it is read ahead. Some templates also "
    "have an option that keeps reasoning.",
    "template": "Use a template that leaves earlier turns as they were.",
    "date": "This happens once a day. A template without the date avoids it.",
    "unfinished": "Let a request finish before you send its prompt again.",
    "evicted": "Raise --memory-bytes or the server's own limit on its cache, or give the disk "
    "cache room with --disk-cache-bytes.",
    "checkpoint": "Keep checkpoint-rescue on, and give it room with --checkpoint-bytes.",
    "disabled": "Leave out the flag or variable that turns it off. A fix's note may name it.",
    "restart": _KEEP_ON_DISK,
    "sleep": _KEEP_ON_DISK,
    "model": _KEEP_ON_DISK,
    "off": "Leave cache_prompt out of the request.",
    "unknown": "If conversations take turns, give the server's cache more room. On llama-server "
    "that is --cache-ram.",
}
_LOSSES = {
    "restart": "the server has restarted since",
    "sleep": "the server has slept since",
    "model": "another model was used in between",
    "off": "the request has turned the cache off",
    "date": "the template prints the date, which has changed",
    "unfinished": "the earlier request with this prompt had not finished",
    "evicted": "evicted for memory",
    "checkpoint": "the model's state cannot be cut back, and no checkpoint was near",
    "disabled": "the server's prompt cache is off",
    "unknown": "the cause is not known",
}


@dataclass(frozen=True)
class Miss:
    """Says why a prompt was computed again. `token` counts the tokens before that place."""

    kind: str
    cause: str
    remedy: str
    turn: int | None = None
    character: int | None = None
    token: int | None = None


def changed_by_client(change: Change, reused: int) -> Miss:
    """Return the miss of a prompt that does not continue an earlier one."""
    remedy = _REMEDIES[change.kind]
    return Miss(change.kind, change.description, remedy, change.turn, change.character, reused)


def not_reused(kind: str, reused: int) -> Miss:
    """Return the miss of a prompt whose messages the server has had before."""
    return Miss(kind, _LOSSES[kind], _REMEDIES[kind], token=reused)


def rewritten_by_template(change: Change, shared: int) -> Miss:
    """Return the miss of a prompt whose earlier messages have become other tokens."""
    if change.turn:
        cause = f"the template dropped the reasoning of turn {change.turn}"
        return Miss("reasoning", cause, _REMEDIES["reasoning"], change.turn, token=shared)
    cause = f"the template wrote the same messages otherwise from token {shared + 1}"
    return Miss("template", cause, _REMEDIES["template"], token=shared)
