from collections.abc import Callable
from typing import Any

from fixserve import Fix, Wrap, hookimpl, record
from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.mlx_lm.models import tiny_model

ID = "mlx-lm.query-string"


def drop_query(wrapped: Callable[[], bool], handler: Any) -> bool:
    parsed = wrapped()
    if parsed and "?" in handler.path:
        handler.path = handler.path.partition("?")[0]
        record(ID, "repaired", "dropped a query string")
    return parsed


def azure_style_url(lab: Lab) -> Evidence:
    """Some clients add their API version to every URL."""
    with lab.serve("--model", tiny_model(lab, "dense")) as server:
        reply = server.post("/v1/completions?api-version=1", {"prompt": "Hi", "max_tokens": 2})
        yield Check("the request is served", reply.ok, str(reply))


@hookimpl
def fixserve_fixes() -> list[Fix]:
    wrap = Wrap("mlx_lm.server:APIHandler.parse_request", drop_query)
    return [Fix(id=ID, symptom="A URL with a query string gets 404.", wraps=[wrap])]


@hookimpl
def fixserve_cases() -> list[Case]:
    return [Case(ID, azure_style_url)]
