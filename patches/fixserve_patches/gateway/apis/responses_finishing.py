"""Completes a reply of OpenAI's responses, whether the server wrote it or the gateway.

It adds the fields that the API requires and that follow from the rest, gives calls the client's own
names and kinds back, and has the response stored.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

from fixserve import ApiError
from fixserve.host.settings import DEFAULT_MODEL
from fixserve.protocol.paths import Body, at, objects_in
from fixserve.protocol.responses import Responses
from fixserve_patches.gateway.apis.responses_tools import Tools

_ENDINGS = ("completed", "incomplete")
_OUTPUT_TOKENS = ("usage", "output_tokens")
_ECHOED = ["instructions", "max_output_tokens", "metadata", "previous_response_id", "reasoning"]
_ECHOED += ["temperature", "text", "top_p"]
_OF_ITEMS: dict[object, Body] = {
    "message": {"role": "assistant", "status": "completed", "content": []},
    "reasoning": {"summary": []},
}


def _filled(given: Body, defaults: Body) -> dict[str, Any]:
    """Null counts as missing."""
    return {**given, **{name: value for name, value in defaults.items() if given.get(name) is None}}


def is_cut_untold(response: Body, request: Body) -> bool:
    """llama-server calls a reply completed though its limit has cut it."""
    limit, used = request.get("max_output_tokens"), at(response, _OUTPUT_TOKENS)
    is_untold = response.get("status") == "completed" and "incomplete_details" not in response
    return is_untold and limit is not None and used == limit


class Finisher:
    """For one reply to `request`. `latest` is its response, as the client last saw it."""

    def __init__(self, request: Body, tools: Tools, keep: Callable[[Body], None]) -> None:
        self._request = request
        self._tools = tools
        self._keep = keep
        self._created_at = int(time.time())
        self._count = 0
        self._places: dict[object, int] = {}
        self._custom: set[object] = set()
        self.latest: Body = {}

    def response(self, given: Body) -> Body:
        asked = self._request
        given = {**given, "status": "incomplete"} if is_cut_untold(given, asked) else given
        defaults: dict[str, Any] = {"object": "response", "created_at": self._created_at}
        defaults |= {"model": asked.get("model") or DEFAULT_MODEL, "parallel_tool_calls": True}
        defaults |= {"tool_choice": "auto", "tools": []}
        defaults |= {n: asked[n] for n in (*_ECHOED, *defaults) if asked.get(n) is not None}
        response = _filled(given, defaults)
        response |= {name: asked[name] for name in ("tools", "tool_choice") if asked.get(name)}
        response["output"] = [*map(self._item, objects_in(given.get("output")))]
        if given.get("status") == "incomplete":
            response = _filled(response, {"incomplete_details": {"reason": "max_output_tokens"}})
        if given.get("usage"):
            response["usage"] = _usage(given["usage"])
        if given.get("status") in _ENDINGS:
            self._keep(response)
        self.latest = response
        return response

    def events(self, given: Body) -> Iterator[Body]:
        kind, event = str(given.get("type")), dict(given)
        item = event.get("item") or {}
        if (name := event.get("item_id") or item.get("id") or item.get("call_id")) is not None:
            place = self._places.setdefault(name, len(self._places))
            event.setdefault("output_index", place)
        if name in self._custom and "function_call_arguments" in kind:
            return  # its text is known only when the JSON around it is whole
        if isinstance(event.get("response"), dict):
            event["response"] = self.response(event["response"])
            event |= (
                {"type": "response.incomplete"} if self.latest.get("status") == "incomplete" else {}
            )
        elif item:
            event["item"] = self._item(item)
            if self._tools.is_custom(item):
                self._custom.add(name)
                yield from self._custom_input(event) if kind.endswith(".done") else ()
        elif ".function_call" not in kind and kind != "error":
            event.setdefault("summary_index" if "summary" in kind else "content_index", 0)
            if ".output_text." in kind:
                event.setdefault("logprobs", [])
            if isinstance(event.get("part"), dict):
                event["part"] = _part(event["part"])
        yield self._numbered(event)

    def still_working(self) -> Iterator[Body]:
        """Codex's time limit takes no notice of comments."""
        if self.latest.get("status") == "in_progress":
            yield self._numbered({"type": "response.in_progress", "response": self.latest})

    def failure(self, error: ApiError) -> Iterator[Body]:
        """The SDKs raise at the second, and Codex reads only the first."""
        body = Responses().error_body(error)
        if self.latest:
            code = error.code if error.code == "context_length_exceeded" else "server_error"
            failed = {"status": "failed", "error": {"code": code, "message": str(error)}}
            yield self._numbered({"type": "response.failed", "response": {**self.latest, **failed}})
        yield self._numbered({**body["error"], **body, "type": "error"})

    def _numbered(self, event: dict[str, Any]) -> Body:
        event["sequence_number"], self._count = self._count, self._count + 1
        return event

    def _item(self, item: Body) -> Body:
        item = _filled(self._tools.restored(item), _OF_ITEMS.get(item.get("type"), {}))
        if isinstance(item.get("content"), list):
            item["content"] = [*map(_part, objects_in(item["content"]))]
        return item

    def _custom_input(self, done: Body) -> Iterator[Body]:
        item, kind = done["item"], "response.custom_tool_call_input"
        place = {"item_id": item.get("id", item["call_id"]), "output_index": done["output_index"]}
        yield self._numbered({"type": f"{kind}.delta", **place, "delta": item["input"]})
        yield self._numbered({"type": f"{kind}.done", **place, "input": item["input"]})


def _part(part: Body) -> Body:
    return _filled(part, {"annotations": []}) if part.get("type") == "output_text" else part


def _usage(given: Body) -> Body:
    usage = _filled(given, {"input_tokens": 0, "output_tokens": 0})
    details = {
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    usage |= {name: _filled(usage.get(name) or {}, details[name]) for name in details}
    return _filled(usage, {"total_tokens": usage["input_tokens"] + usage["output_tokens"]})
