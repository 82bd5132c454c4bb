"""The few lines that the gateway prints once its server is ready."""

import sys
from collections.abc import Sequence
from contextlib import suppress

from fixserve.errors import ApiError, printable
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.handler import Handler
from fixserve.gateway.reports import Overview

_ANY_HOST = {"//0.0.0.0:": "//127.0.0.1:", "//[::]:": "//[::1]:"}
_MODELS_NAMED = 3


async def greet(handler: Handler, child: ChildClient, places: Sequence[str]) -> None:
    with suppress(ApiError):  # it did not start
        await child.supervisor.ready()
        rows = _rows(await handler.overview(), _base(places, child.backend.prefix))
        lines = (f"  {name:<12} {printable(value)}" for name, value in rows.items() if value)
        print("fixserve is ready", *lines, sep="\n", file=sys.stderr, flush=True)


def _base(places: Sequence[str], prefix: str) -> str:
    urls = sorted((place for place in places if "://" in place), key=lambda url: "[" in url)
    if not urls:
        return f"{places[0]}:{prefix}"
    for anywhere, here in _ANY_HOST.items():
        urls[0] = urls[0].replace(anywhere, here)
    return urls[0] + prefix


def _rows(overview: Overview, base: str) -> dict[str, str]:
    models = [model for model in overview.models if model.get("default")] or overview.models
    names = [str(model.get("id")) for model in models]
    if len(names) > _MODELS_NAMED:
        names[_MODELS_NAMED:] = [f"and {len(names) - _MODELS_NAMED} more"]
    context = models[0].get("context_length") if len(models) == 1 else None
    return {
        "model" if len(models) == 1 else "models": ", ".join(names),
        "context": f"{context:,} tokens" if isinstance(context, int) else "",
        "for clients": f"{base}/v1",
        "status page": f"{base}/fixserve/",
        "fixes": f"{overview.fixes} on; `fixserve list` names them",
    }
