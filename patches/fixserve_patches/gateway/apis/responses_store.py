"""Keeps the latest responses, for `previous_response_id` and for references to items."""

import json
from typing import Any

from fixserve import ApiError
from fixserve.protocol.paths import Body, at
from fixserve.protocol.responses import items_of
from fixserve_patches.gateway.apis.errors import field
from fixserve_patches.gateway.apis.recent_texts import RecentTexts
from fixserve_patches.shared.history.content import without

MAX_BYTES = 64 * 2**20


def not_found(param: str) -> ApiError:
    """Returns the error for an unknown id. Another key's id gets the same, so none is revealed."""
    message = (
        f"The response or item that {param} names was not found. Only the latest of each API key "
        "are kept, until the server ends. Send the whole history as input."
    )
    code = "item_not_found" if param == "input" else "previous_response_not_found"
    return ApiError(message, status=404, param=param, code=code)


class ResponseStore:
    """Each response has its whole history, as JSON, so that losing an older one does no harm.

    An entry is found only for the `owner` that it was kept for.
    """

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._texts = RecentTexts(max_bytes)

    def expanded(self, body: Body, owner: bytes = b"") -> Body:
        """Returns the request with the previous response and the items that it refers to."""
        previous = field(body, "previous_response_id", str, optional=True)
        if not previous:
            return self.with_referenced_items(body, owner)
        earlier = self._get(owner, previous, "previous_response_id")
        body = {"input": [], **without(body, "previous_response_id")}
        body = self.with_referenced_items(body, owner)
        return {**body, "input": [*earlier, *items_of(body)]}

    def with_referenced_items(self, body: Body, owner: bytes) -> Body:
        if isinstance(field(body, "input", str, list), str):
            return body
        items = [
            self._get(owner, str(item["id"]), "input")[-1] if _is_reference(item) else item
            for item in items_of(body)
        ]
        return {**body, "input": items}

    def keep(
        self, body: Body, response: Body, owner: bytes = b"", *, may_use_disk: bool = False
    ) -> bool:
        """Stores the response to an expanded request. Returns False if it alone is too large."""
        self.keep_items(response, owner, may_use_disk=may_use_disk)
        history = [*items_of(body), *(response.get("output") or [])]
        return self._put(owner, str(response.get("id")), history, may_use_disk)

    def keep_items(self, response: Body, owner: bytes, *, may_use_disk: bool = False) -> None:
        for item in response.get("output") or []:
            self._put(owner, str(item.get("id")), [item], may_use_disk)

    def _get(self, owner: bytes, name: str, param: str) -> list[Any]:
        text = self._texts.get((owner, name))
        if text is None:
            raise not_found(param)
        return list(json.loads(text))

    def _put(self, owner: bytes, name: str, items: list[Any], may_use_disk: bool) -> bool:
        text = json.dumps(items, separators=(",", ":"))
        return self._texts.add((owner, name), text, may_use_disk=may_use_disk)


def _is_reference(item: Any) -> bool:
    is_bare = isinstance(item, dict) and item.keys() <= {"id", "type"} and "id" in item
    return is_bare and at(item, ("type",)) in (None, "item_reference")
