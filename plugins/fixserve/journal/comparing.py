"""Sets each request against the latest of each conversation.

Those few prompts are held in memory, as the server's own cache holds them. None is ever shown.
"""

import threading
from contextlib import suppress
from dataclasses import dataclass

from fixserve.journal.causes import NEW, Change, Prompt
from fixserve.journal.entries import Entry
from fixserve.protocol.request import Request

_MOST, _MOST_BYTES = 32, 8 * 2**20
_MALFORMED = (AttributeError, KeyError, TypeError, IndexError, ValueError, RecursionError)


@dataclass(eq=False)
class Latest:
    """`origin` is the caller's own handle on that request."""

    entry: Entry
    prompt: Prompt
    size: int
    origin: object


class Conversations:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: list[Latest] = []

    def compare(self, entry: Entry, request: Request, size: int, origin: object = None) -> object:
        """Gives an entry that has ended its `change`. Returns the earlier request's origin."""
        if entry.reused is None or size > _MOST_BYTES:
            return None
        with self._lock, suppress(*_MALFORMED):
            if request.is_chat:
                prompt = Prompt.of_chat(request.dialect.as_chat(request.body))
            else:
                prompt = Prompt.of_text(request.body["prompt"])
            nearest = self._explain(entry, prompt)
            if request.body.get("cache_prompt") is False and nearest:
                entry.change, entry.interruption = Change("none"), "off"
            self._latest.append(Latest(entry, prompt, size, origin))
            while len(self._latest) > _MOST or sum(e.size for e in self._latest) > _MOST_BYTES:
                del self._latest[0]
            return nearest and nearest.origin
        return None

    def _explain(self, entry: Entry, prompt: Prompt) -> Latest | None:
        alike = [(prompt.likeness(each.prompt), each) for each in reversed(self._latest)]
        likeness, nearest = max(alike, key=lambda pair: pair[0], default=((), None))
        if nearest is None or not any(likeness):
            entry.change = NEW
            return None
        entry.change, earlier = prompt.change_from(nearest.prompt), nearest.entry
        entry.earlier = earlier.facts["prompt"]
        since = self._latest[self._latest.index(nearest) :]
        if entry.run != earlier.run:
            entry.interruption = "restart"
        elif any(each.entry.model != entry.model for each in since):
            entry.interruption = "model"
        if entry.change.kind == "none":
            self._latest.remove(nearest)
        return nearest
