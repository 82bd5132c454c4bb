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
from fixserve_patches.features.mlx.context_size import context_size
from fixserve_patches.features.model_list import completed
from fixserve_patches.mlx_lm.adapter import http, server, upstream

FIX = ModuleFix(__name__, wraps=[server.with_job])


@FIX.wrap(upstream.HANDLER, "handle_models_request")
def _list(proceed: Proceed[None], handler: Any, /) -> None:
    with temporarily(handler, "wfile", written := io.BytesIO()), suppress(Exception):
        proceed()
    listing = json_object(written.getvalue().partition(b"\r\n\r\n")[2])
    provider = handler.response_generator.model_provider
    own = provider.cli_args.model or server.name_in(provider) or None
    own = str(Path(own).resolve()) if own and Path(own).exists() else own  # as upstream names it
    http.ADAPTER.send(handler, 200, json.dumps(completed(listing, own, context_size)).encode())
