"""Compares each request with the latest one of each conversation.

Those few prompts are held in memory, as the server's own cache holds them. None is ever shown.
"""

import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date

from fixserve.journal.entry import Earlier, Entry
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
        # A prompt whose client has left may have been begun, though the server tells no counts.
        is_left = entry.status is None and entry.facts.get("has_begun")
        if (entry.reused is None and not is_left) or size > _MAX_BYTES:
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
                entry.earlier = self._described(nearest, entry)
                entry.change = prompt.change_from(nearest.prompt)
                if entry.change.kind == "none":  # the new prompt takes its place
                    self._latest.remove(nearest)
                if request.body.get("cache_prompt") is False:
                    entry.change = Change("none")
                    entry.earlier = replace(entry.earlier, interruption="off")
            self._remember(Latest(entry, prompt, size, origin))
            return nearest.origin if nearest else None
        return None

    def _nearest_to(self, prompt: Prompt) -> Latest | None:
        """Return the most similar request, and of equals the newest, unless all are unrelated."""
        newest_first = self._latest[::-1]
        nearest = max(newest_first, key=lambda each: prompt.kinship(each.prompt), default=None)
        if nearest is None or any(prompt.kinship(nearest.prompt)):
            return nearest
        # This takes longer to tell, so it is asked only of a prompt that continues none.
        nearest = max(newest_first, key=lambda each: prompt.likeness(each.prompt))
        return nearest if any(prompt.likeness(nearest.prompt)) else None

    def _described(self, nearest: Latest, entry: Entry) -> Earlier:
        """Return what is known of an earlier request, as it bears on this one."""
        earlier = nearest.entry
        since = [each.entry for each in self._latest[self._latest.index(nearest) :]]
        models = {each.facts["model"] for each in (*since, entry) if "model" in each.facts}
        interruption = ""
        if entry.run.restarts != earlier.run.restarts:
            interruption = "restart"
        elif entry.run.sleeps != earlier.run.sleeps:
            interruption = "sleep"
        elif len(models) > 1:
            interruption = "model"
        began = entry.facts.get("began", entry.arrived)
        return Earlier(
            tokens=earlier.facts.get("prompt"),
            interruption=interruption,
            is_of_another_day=_day_of(earlier) != _day_of(entry),
            had_finished=earlier.status == 200 and (earlier.ended or began) <= began,
            is_followed_by_others=len(since) > 1,
        )

    def _remember(self, latest: Latest) -> None:
        self._latest.append(latest)
        while len(self._latest) > _MAX_PROMPTS or self._size() > _MAX_BYTES:
            del self._latest[0]

    def _size(self) -> int:
        return sum(each.size for each in self._latest)


def _day_of(entry: Entry) -> date:
    return date.fromtimestamp(entry.arrived)
