"""Lists a server's fixes, with those that the gateway gives to all."""

from dataclasses import replace
from importlib import import_module

from fixserve import Fix
from fixserve_patches.gateway.choices import choices

_HERE = __name__.rpartition(".")[0]
MESSAGES_LAYER = f"{_HERE}.apis.messages_layer:MessagesApi"


def own_fixes(server: str, names: str) -> list[Fix]:
    """Those of a Python server's own modules."""
    package = f"fixserve_patches.{server}.fixes".replace("-", "_")
    modules = (import_module(f"{package}.{name.replace('-', '_')}") for name in names.split())
    return [module.FIX.frozen() for module in modules]


def fixes_of(
    server: str, names: str, *in_gateway: Fix, with_tools: str = "", api_state: str = ""
) -> tuple[Fix, ...]:
    """A Python server's own, then those that it gets from the gateway.

    Without supervision there is no gateway, and so none of those. `with_tools` are the releases
    that read tools. `api_state` names a layer that sets again what a restart has undone.
    """
    outside = (
        billing_line(server),
        *in_gateway,
        keep_alive(server),
        choices(server),
        schema_check(server, with_tools),
    )
    needing = (replace(fix, requires=(f"{server}.supervision",)) for fix in outside)
    supervised = supervision(server)
    if api_state:
        supervised = replace(supervised, layers=(*supervised.layers, api_state))
    return (*own_fixes(server, names), supervised, *needing)


def billing_line(server: str) -> Fix:
    return Fix(
        id=f"{server}.billing-line",
        symptom="Claude Code's first line changes with each conversation, so no cache is reused.",
        remedy="Replaces that line, which means nothing to the model, with a fixed one.",
        layers=(f"{_HERE}.billing_line:BillingLine",),
    )


def responses_api(
    server: str,
    symptom: str = "There is no /v1/responses, which Codex needs.",
    remedy: str = "The gateway serves it from chat completions.",
    layer: str = f"{_HERE}.apis.responses_layer:ResponsesApi",
) -> Fix:
    return Fix(id=f"{server}.responses-api", symptom=symptom, remedy=remedy, layers=(layer,))


def schema_check(server: str, affects: str = "") -> Fix:
    return Fix(
        id=f"{server}.schema-check",
        symptom="A reply or a strict tool's call breaks a keyword that the grammar leaves out.",
        remedy="The gateway checks it, and fails that request with 422.",
        affects=affects,
        layers=(f"{_HERE}.schema_check:SchemaCheck",),
    )


def keep_alive(server: str) -> Fix:
    return Fix(
        id=f"{server}.keep-alive",
        symptom="A stream is silent while it waits, reads a prompt or holds back a tool call.",
        remedy="The gateway sends a sign of life after each 10 s of silence.",
        layers=(f"{_HERE}.keep_alive:KeepAlive", f"{_HERE}.keep_alive:KeepAliveDuringRestart"),
    )


def supervision(
    server: str, *, streams: str = "A stream that has begun ends with an error."
) -> Fix:
    return Fix(
        id=f"{server}.supervision",
        symptom="A crash, a hang or a GPU's error ends the server for everybody.",
        remedy=(
            "The gateway restarts the server, holds new requests and retries those that have "
            f"sent nothing. {streams} A request that kills it twice alone is refused for a time."
        ),
        layers=("fixserve.gateway.supervision:Supervision",),
    )
