"""Keeps the latest responses in memory, for `previous_response_id` and for references to items."""

import json
from collections import OrderedDict
from typing import Any

from fixserve import ApiError
from fixserve.protocol.paths import Body, at
from fixserve.protocol.responses import items_of
from fixserve_patches.features.apis.errors import field
from fixserve_patches.features.history.content import without

MAX_BYTES = 64 * 2**20
# What an entry takes beside its text.
_ENTRY_BYTES = 256


class ResponseStore:
    """Each response has its whole history, as JSON, so that losing an older one does no harm."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._entries: OrderedDict[str, str] = OrderedDict()
        self._bytes = 0

    def expanded(self, body: Body) -> Body:
        """The request with the items that it refers to."""
        previous = field(body, "previous_response_id", str, optional=True)
        if previous:
            body = {"input": [], **without(body, "previous_response_id")}
        if isinstance(field(body, "input", str, list), str) and not previous:
            return body
        earlier = self._get(previous, "previous_response_id") if previous else []
        own = [
            self._get(str(item["id"]), "input")[-1] if _is_reference(item) else item
            for item in items_of(body)
        ]
        return {**body, "input": [*earlier, *own]}

    def keep(self, body: Body, response: Body) -> bool:
        """`body` is expanded. False if the response alone is too large."""
        output = response.get("output") or []
        for item in output:
            self._put(str(item.get("id")), [item])
        return self._put(str(response.get("id")), [*items_of(body), *output])

    def _get(self, name: str, param: str) -> list[Any]:
        if name not in self._entries:
            message = (
                f"The response or item that {param} names was not found. Only the latest are "
                "kept, until the server ends. Send the whole history as input."
            )
            is_item = param == "input"
            code = "item_not_found" if is_item else "previous_response_not_found"
            raise ApiError(message, status=404 if is_item else 400, param=param, code=code)
        self._entries.move_to_end(name)
        return list(json.loads(self._entries[name]))

    def _put(self, name: str, items: list[Any]) -> bool:
        text = json.dumps(items, separators=(",", ":"))
        if name in self._entries or len(text) + _ENTRY_BYTES > self._max_bytes:
            return name in self._entries
        self._entries[name] = text
        self._bytes += len(text) + _ENTRY_BYTES
        while self._bytes > self._max_bytes:
            self._bytes -= len(self._entries.popitem(last=False)[1]) + _ENTRY_BYTES
        return True


def _is_reference(item: Any) -> bool:
    is_bare = isinstance(item, dict) and item.keys() <= {"id", "type"} and "id" in item
    return is_bare and at(item, ("type",)) in (None, "item_reference")
