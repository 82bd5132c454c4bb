"""The models of a server in router mode."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import parse_qs, urlencode, urlsplit

from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.protocol.chunk import Headers
from fixserve.protocol.paths import Body, at, objects_in

_PAUSE_SECONDS = 0.02
_UNLOAD_SECONDS = 30


def own_model(listing: Body) -> str | None:
    """Return the model that stands for the server: the first that is loaded, or the only one."""
    entries = objects_in(listing.get("data"))
    loaded = [entry for entry in entries if is_loaded(entry)]
    if loaded:
        return str(loaded[0].get("id"))
    return str(entries[0].get("id")) if len(entries) == 1 else None


def is_loaded(entry: Body) -> bool:
    """Return whether a listed model has a process. Only a router gives its models a status."""
    return at(entry, ("status", "value")) in (None, "loaded", "loading", "sleeping")


def route_for(model: object, route: str) -> str:
    """Return the target of a GET about one model, which does not load it."""
    return route if model is None else f"{route}?{urlencode({'model': model, 'autoload': 'false'})}"


def route_as_for(request: GatewayRequest, route: str, **query: str) -> str:
    """Return the target of a question that loads a model only if `request` itself would."""
    given = parse_qs(urlsplit(request.target).query)
    if "autoload" in given:
        query["autoload"] = given["autoload"][0]
    return f"{route}?{urlencode(query)}" if query else route


def without_loading(request: GatewayRequest) -> GatewayRequest:
    """Return the request as a basis for questions after its end, which must load no model."""
    return replace(request, target=f"{request.route}?autoload=false")


async def entries_of(child: ChildClient, headers: Headers) -> Sequence[Body]:
    """Return the server's list of models."""
    return objects_in(at(await child.look("/v1/models", headers), ("data",)))


async def entry_of(child: ChildClient, headers: Headers, name: str) -> Body | None:
    """Return the listed model with this id or alias, if there is one."""
    for entry in await entries_of(child, headers):
        if name == entry.get("id") or name in (entry.get("aliases") or ()):
            return entry
    return None


async def is_full(child: ChildClient, headers: Headers) -> bool:
    """Return whether one more model would push another out."""
    most = at(await child.look("/props", headers), ("max_instances",))
    if not most:
        return False
    loaded = [entry for entry in await entries_of(child, headers) if is_loaded(entry)]
    return bool(len(loaded) >= most)


async def is_listed(child: ChildClient, headers: Headers, name: str, arguments: object) -> bool:
    """Return whether the router takes the run with these arguments for loaded."""
    entry = await entry_of(child, headers, name) or {}
    return is_loaded(entry) and at(entry, ("status", "args")) == arguments


async def unload(child: ChildClient, headers: Headers, name: str) -> None:
    """Have a model unloaded, and wait until its present run has ended."""
    arguments = at(await entry_of(child, headers, name), ("status", "args"))
    await child.look("/models/unload", headers, {"model": name})
    deadline = time.monotonic() + _UNLOAD_SECONDS
    while time.monotonic() < deadline and await is_listed(child, headers, name, arguments):
        await asyncio.sleep(_PAUSE_SECONDS)


async def load(child: ChildClient, headers: Headers, name: str) -> None:
    """Have a model loaded, even without autoload, and wait until that succeeds or fails."""
    await child.look("/models/load", headers, {"model": name})
    await wait_while_loading(child, headers, name)


async def wait_while_loading(child: ChildClient, headers: Headers, name: str) -> None:
    """Return as soon as the router is not loading this model."""
    while at(await entry_of(child, headers, name), ("status", "value")) == "loading":
        await asyncio.sleep(_PAUSE_SECONDS)
