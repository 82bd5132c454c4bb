"""The server keeps its own store, its summaries and the tools that it can describe."""

import re

from fixserve.gateway.backend import Call, ChildClient, Head, Layer, PassingRequest, Relay, Sink
from fixserve.protocol.paths import Body, at
from fixserve_patches.gateway.apis.owners import owner_of
from fixserve_patches.gateway.apis.responses_layer import ResponsesApi
from fixserve_patches.gateway.apis.responses_store import not_found

_TOOLS = ("shell", "apply_patch")
# The server keeps 1,024 responses by default.
_REMEMBERED_OWNERS = 2**15


class OwnResponses(ResponsesApi):
    private_events = ("response.prompt_progress", "response.generation_progress")
    own_kinds = (
        *(f"{tool}{ending}" for tool in _TOOLS for ending in ("", "_call", "_call_output")),
        *("compaction", "compaction_trigger"),
    )

    def expanded(self, request: Body, owner: bytes) -> Body:
        """The server reads `previous_response_id` itself, but no reference to an item."""
        return self.store.with_referenced_items(request, owner)

    def keep(self, request: Body, owner: bytes, response: Body, *, may_use_disk: bool) -> None:
        if request.get("store") is not False:
            self.store.keep_items(response, owner, may_use_disk=may_use_disk)


class ResponseOwners(Layer):
    """Lets only the key that made a response reach it in the server's own store."""

    watched_routes = re.compile(r"(/v1)?/responses/.+")

    def __init__(self, link: ChildClient, fix_id: str) -> None:
        super().__init__(link, fix_id)
        self._owners: dict[str, bytes] = {}

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        if "/responses" not in call.route:
            await onward(call, sink)
            return
        owner = owner_of(call.headers)
        self._check(call.body.get("previous_response_id"), owner, "previous_response_id")
        await onward(call, _NoteOwner(sink, call, owner, self._owners))

    async def before_passing(self, request: PassingRequest) -> None:
        name = request.route.partition("/responses/")[2].partition("/")[0]
        self._check(name, owner_of(request.headers), "response_id")

    def _check(self, name: object, owner: bytes, param: str) -> None:
        if isinstance(name, str) and self._owners.get(name, owner) != owner:
            raise not_found(param)


class _NoteOwner(Sink):
    """Notes whose a response is, before its id has left the gateway."""

    def __init__(self, onward: Sink, call: Call, owner: bytes, owners: dict[str, bytes]) -> None:
        super().__init__(onward)
        self._call = call
        self._owner = owner
        self._owners = owners

    async def whole(self, head: Head, data: bytes) -> None:
        chunk = self._call.chunk(data)
        self._note(chunk.json.get("id"))
        await self.onward.whole(head, chunk)

    async def event(self, data: bytes) -> None:
        chunk = self._call.chunk(data)
        self._note(at(chunk.json, ("response", "id")))
        await self.onward.event(chunk)

    def _note(self, name: object) -> None:
        if isinstance(name, str):
            self._owners.setdefault(name, self._owner)
        if len(self._owners) > _REMEMBERED_OWNERS:
            del self._owners[next(iter(self._owners))]
