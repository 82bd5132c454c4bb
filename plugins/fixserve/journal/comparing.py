"""Compares each request with the latest one of each conversation.

Those few prompts are held in memory, as the server's own cache holds them. None is ever shown.
"""

import threading
from contextlib import suppress
from dataclasses import dataclass

from fixserve.journal.entries import Entry
from fixserve.journal.prompts import NEW_CONVERSATION, Change, Prompt
from fixserve.protocol.request import Request

_MAX_PROMPTS = 32
_MAX_BYTES = 8 * 2**20
_MALFORMED = (AttributeError, KeyError, TypeError, IndexError, ValueError, RecursionError)


@dataclass(eq=False)
class Latest:
    """The latest request of a conversation. `origin` is the caller's own handle on it."""

    entry: Entry
    prompt: Prompt
    size: int
    origin: object


class Conversations:
    """Remembers the latest prompt of each recent conversation."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: list[Latest] = []

    def compare(self, entry: Entry, request: Request, size: int, origin: object = None) -> object:
        """Set the `change` of an entry that has ended, whose request has `size` bytes.

        Return the `origin` of the earlier request that it was compared with, or None.
        """
        if entry.reused is None or size > _MAX_BYTES:
            return None
        with self._lock, suppress(*_MALFORMED):
            if request.is_chat:
                prompt = Prompt.of_chat(request.dialect.as_chat(request.body))
            else:
                prompt = Prompt.of_text(request.body["prompt"])
            nearest = self._nearest_to(prompt)
            if nearest is None:
                entry.change = NEW_CONVERSATION
            else:
                self._explain(entry, prompt, nearest)
                if request.body.get("cache_prompt") is False:
                    entry.change = Change("none")
                    entry.interruption = "off"
            self._remember(Latest(entry, prompt, size, origin))
            return nearest.origin if nearest else None
        return None

    def _nearest_to(self, prompt: Prompt) -> Latest | None:
        """Return the most similar request, and of equals the newest, unless all are unrelated."""
        scored = [(prompt.similarity(each.prompt), each) for each in reversed(self._latest)]
        if not scored:
            return None
        score, nearest = max(scored, key=lambda pair: pair[0])
        return nearest if any(score) else None

    def _explain(self, entry: Entry, prompt: Prompt, nearest: Latest) -> None:
        entry.change = prompt.change_from(nearest.prompt)
        entry.earlier_tokens = nearest.entry.facts["prompt"]
        since = self._latest[self._latest.index(nearest) :]
        if entry.run != nearest.entry.run:
            entry.interruption = "restart"
        elif any(each.entry.model != entry.model for each in since):
            entry.interruption = "model"
        if entry.change.kind == "none":  # the new prompt takes its place
            self._latest.remove(nearest)

    def _remember(self, latest: Latest) -> None:
        self._latest.append(latest)
        while len(self._latest) > _MAX_PROMPTS or self._size() > _MAX_BYTES:
            del self._latest[0]

    def _size(self) -> int:
        return sum(each.size for each in self._latest)
