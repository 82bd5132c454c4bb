"""/v1/models has no body without a Hugging Face cache, and never tells the context size.

Always lists the server's own model, first, and gives each model's context size.
"""

import io
import json
from contextlib import suppress
from typing import Any

from fixserve import ModuleFix, Proceed, temporarily
from fixserve.protocol.sse import json_object
from fixserve_patches.mlx.context_size import context_size
from fixserve_patches.mlx_lm.adapter import http, server, upstream
from fixserve_patches.mlx_lm.adapter.listing import as_listed, context_of_loaded
from fixserve_patches.shared.model_list import completed

FIX = ModuleFix(__name__, wraps=[server.with_job])


@FIX.around(upstream.HANDLER.function("handle_models_request"))
def _list_models(proceed: Proceed[None], handler: Any, /) -> None:
    written = io.BytesIO()
    with temporarily(handler, "wfile", written), suppress(Exception):
        proceed()
    _, _, body = written.getvalue().partition(b"\r\n\r\n")
    provider = handler.response_generator.model_provider
    own = as_listed(provider.cli_args.model or server.name_in(provider))
    loaded = as_listed(server.name_in(provider))

    def context_of(name: str) -> int | None:
        return context_of_loaded(provider) if name == loaded else context_size(name)

    answer = completed(json_object(body), own or None, context_of)
    http.ADAPTER.send(handler, 200, json.dumps(answer).encode())
