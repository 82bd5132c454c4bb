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
from fixserve_patches.mlx_lm.adapter.state import model_state
from fixserve_patches.shared.model_list import completed

FIX = ModuleFix(__name__, wraps=[server.with_job])


@FIX.around(upstream.HANDLER.function("handle_models_request"))
def _list_models(proceed: Proceed[None], handler: Any, /) -> None:
    written = io.BytesIO()
    with temporarily(handler, "wfile", written), suppress(Exception):
        proceed()
    _, _, body = written.getvalue().partition(b"\r\n\r\n")
    provider = handler.response_generator.model_provider
    own = _as_listed(provider.cli_args.model or server.name_in(provider))
    loaded = _as_listed(server.name_in(provider))

    def context_of(name: str) -> int | None:
        """Return the model's own context size, or as much of it as the memory budget holds."""
        size = context_size(name)
        admission = model_state(provider.model).admission
        if size and admission and name == loaded:
            return admission.footprint.context_to_advertise(size)
        return size

    answer = completed(json_object(body), own or None, context_of)
    http.ADAPTER.send(handler, 200, json.dumps(answer).encode())


def _as_listed(name: str) -> str:
    """Return a model's name as upstream lists it, which for a folder is its full path."""
    return str(Path(name).resolve()) if name and Path(name).exists() else name
