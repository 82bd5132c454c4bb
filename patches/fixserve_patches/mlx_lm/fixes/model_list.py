"""/v1/models has no body without a Hugging Face cache, and never tells the context size.

Always lists the server's own model, first, and gives each model's context size.
"""

import io
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from fixserve import ModuleFix, Proceed, temporarily
from fixserve.protocol.sse import json_object
from fixserve_patches.mlx.context_size import context_size
from fixserve_patches.mlx_lm.adapter import http, server, upstream
from fixserve_patches.mlx_lm.fixes.memory_budget import context_that_fits
from fixserve_patches.shared.model_list import completed

FIX = ModuleFix(__name__, wraps=[server.with_job])


@FIX.around(upstream.HANDLER.function("handle_models_request"))
def _list(proceed: Proceed[None], handler: Any, /) -> None:
    with temporarily(handler, "wfile", written := io.BytesIO()), suppress(Exception):
        proceed()
    listing = json_object(written.getvalue().partition(b"\r\n\r\n")[2])
    provider = handler.response_generator.model_provider
    own = provider.cli_args.model or server.name_in(provider) or None
    loaded = _as_listed(server.name_in(provider))

    def context_of(name: str) -> int | None:
        size = context_size(name)
        return context_that_fits(provider, size) if size and name == loaded else size

    answer = completed(listing, own and _as_listed(own), context_of)
    http.ADAPTER.send(handler, 200, json.dumps(answer).encode())


def _as_listed(name: str) -> str:
    """Upstream lists a folder by its full path."""
    return str(Path(name).resolve()) if name and Path(name).exists() else name
