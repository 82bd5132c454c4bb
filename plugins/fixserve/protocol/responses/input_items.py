"""Lists the input of a stored response, a page at a time."""

from collections.abc import Mapping
from typing import Any

from fixserve.errors import RequestError
from fixserve.protocol.paths import Body

_USUAL_LIMIT = 20
_LARGEST_LIMIT = 100


def page_of(given: list[Body], response_id: str, query: Mapping[str, str]) -> Body:
    """Return the items that a query's `order`, `after` and `limit` ask for."""
    suffix = response_id.rpartition("_")[2]
    items = [_completed(item, f"item_{suffix}{index}") for index, item in enumerate(given)]
    order = query.get("order", "desc")
    if order not in ("asc", "desc"):
        raise RequestError("order", "order must be asc or desc.")
    if order == "desc":
        items.reverse()
    if after := query.get("after"):
        ids = [item["id"] for item in items]
        if after not in ids:
            raise RequestError("after", "after must be the id of one of this response's items.")
        items = items[ids.index(after) + 1 :]
    page = items[: _limit_in(query)]
    return {
        "object": "list",
        "data": page,
        "first_id": page[0]["id"] if page else None,
        "last_id": page[-1]["id"] if page else None,
        "has_more": len(page) < len(items),
    }


def _limit_in(query: Mapping[str, str]) -> int:
    limit = query.get("limit", str(_USUAL_LIMIT))
    if limit not in map(str, range(1, _LARGEST_LIMIT + 1)):
        raise RequestError("limit", f"limit must be an integer from 1 to {_LARGEST_LIMIT}.")
    return int(limit)


def _completed(given: Body, identifier: str) -> dict[str, Any]:
    """Return an item with the fields that a request may leave out, and a listing has."""
    item = {"type": "message", "status": "completed", **given, "id": given.get("id") or identifier}
    if item["type"] == "message" and isinstance(item.get("content"), str):
        is_output = item.get("role") == "assistant"
        part = {"type": "output_text", "annotations": []} if is_output else {"type": "input_text"}
        item["content"] = [{**part, "text": item["content"]}]
    return item
