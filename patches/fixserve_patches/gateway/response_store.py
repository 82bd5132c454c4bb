"""Keeps the latest responses, for `previous_response_id` and for references to items."""

import hmac
import json
import secrets
from typing import Any

from fixserve import ApiError
from fixserve.protocol.chunk import Headers
from fixserve.protocol.fields import field
from fixserve.protocol.paths import Body, objects_in, without
from fixserve.protocol.responses import items_of
from fixserve_patches.gateway.recent_texts import RecentTexts

MAX_BYTES = 64 * 2**20
_SALT = secrets.token_bytes(32)


def owner_of(headers: Headers) -> bytes:
    """Return a salted digest of a request's API key, which is the same in either header.

    As on llama-server, `Authorization` counts if both are there.
    """
    key = _header(headers, "authorization") or _header(headers, "x-api-key")
    scheme, _, rest = key.partition(" ")
    if scheme.lower() == "bearer":
        key = rest
    return hmac.digest(_SALT, key.encode(errors="surrogateescape"), "sha256")


class ResponseStore:
    """Stores each response with its whole history, so that losing an older one does no harm.

    An entry is found only for the `owner` that it was kept for. Any other gets the same 404 as for
    an unknown id, so that none is revealed.
    """

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._texts = RecentTexts(max_bytes)

    def expanded(self, body: Body, owner: bytes = b"") -> Body:
        """Return the request with the previous response and the items that it refers to."""
        previous = field(body, "previous_response_id", str, optional=True)
        if not previous:
            return self._with_referenced_items(body, owner)
        entry = self._get(owner, "response", previous, "previous_response_id")
        history = [*entry["earlier"], *entry["input"], *objects_in(entry["response"].get("output"))]
        body = {"input": [], **without(body, "previous_response_id")}
        body = self._with_referenced_items(body, owner)
        return {**body, "input": [*history, *items_of(body)]}

    def keep(
        self,
        given: Body,
        expanded: Body,
        response: Body,
        owner: bytes = b"",
        *,
        may_use_disk: bool = False,
    ) -> bool:
        """Store the response to a request, and return False if it alone is too large."""
        for item in objects_in(response.get("output")):
            self._put((owner, "item", str(item.get("id"))), item, may_use_disk)
        items = items_of(expanded)
        first_own = len(items) - len(items_of({"input": [], **given}))
        entry = {"earlier": items[:first_own], "input": items[first_own:], "response": response}
        return self._put((owner, "response", str(response.get("id"))), entry, may_use_disk)

    def response(self, name: str, owner: bytes) -> Body:
        """Return a stored response."""
        found: Body = self._get(owner, "response", name, "response_id")["response"]
        return found

    def input_items(self, name: str, owner: bytes) -> list[Body]:
        """Return the input of a stored response's own request."""
        return list(self._get(owner, "response", name, "response_id")["input"])

    def delete(self, name: str, owner: bytes) -> None:
        """Forget a stored response and its items. Later responses keep their own history."""
        for item in objects_in(self.response(name, owner).get("output")):
            self._texts.remove((owner, "item", str(item.get("id"))))
        self._texts.remove((owner, "response", name))

    def _with_referenced_items(self, body: Body, owner: bytes) -> Body:
        if isinstance(field(body, "input", str, list), str):
            return body
        items = [
            self._get(owner, "item", str(item["id"]), "input") if _is_reference(item) else item
            for item in body["input"]
        ]
        return {**body, "input": items}

    def _get(self, owner: bytes, kind: str, name: str, param: str) -> Any:
        text = self._texts.get((owner, kind, name))
        if text is None:
            message = (
                f"The {kind} that {param} names was not found. Only the latest of each API key "
                "are kept, until the server ends. Send the whole history as input."
            )
            code = "item_not_found" if kind == "item" else "previous_response_not_found"
            raise ApiError(message, status=404, param=param, code=code)
        return json.loads(text)

    def _put(self, key: tuple[bytes, str, str], value: Body, may_use_disk: bool) -> bool:
        text = json.dumps(value, separators=(",", ":"))
        return self._texts.add(key, text, may_use_disk=may_use_disk)


def _is_reference(item: Any) -> bool:
    has_only_an_id = isinstance(item, dict) and item.keys() <= {"id", "type"} and "id" in item
    return has_only_an_id and item.get("type") in (None, "item_reference")


def _header(headers: Headers, wanted: str) -> str:
    return next((value for name, value in headers if name.lower() == wanted), "")
