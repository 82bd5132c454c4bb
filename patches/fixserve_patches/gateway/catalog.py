"""Lists a server's fixes, with those that the gateway gives to all."""

from dataclasses import replace
from importlib import import_module

from fixserve import Fix
from fixserve_patches.gateway.choices import choices

_HERE = __name__.rpartition(".")[0]
MESSAGES_LAYER = f"{_HERE}.messages_api:MessagesApi"
READ_AHEAD_LAYERS = (f"{_HERE}.read_ahead:ReadAhead", f"{_HERE}.read_ahead:ReadAheadAttempt")


def own_fixes(server: str, *names: str) -> list[Fix]:
    """Return the fixes that a Python server's own modules of these names declare."""
    package = f"fixserve_patches.{server}.fixes".replace("-", "_")
    modules = (import_module(f"{package}.{name.replace('-', '_')}") for name in names)
    return [module.FIX.frozen() for module in modules]


def gateway_fixes(server: str, *own: Fix, with_tools: str = "", api_state: str = "") -> list[Fix]:
    """Return the fixes that a Python server gets from the gateway, its `own` among them.

    Without supervision there is no gateway, and so none of those. `with_tools` are the releases
    that read tools. `api_state` names a layer that sets again what a restart has undone.
    """
    outside = (
        billing_line(server),
        deferred_tools(server, with_tools),
        *own,
        agent_notices(server, with_tools),
        compaction(server, with_tools),
        request_fields(server, with_tools),
        keep_alive(server),
        choices(server),
        schema_check(server, with_tools),
    )
    needing = (replace(fix, requires=(*fix.requires, f"{server}.supervision")) for fix in outside)
    supervised = supervision(server)
    if api_state:
        supervised = replace(supervised, layers=(*supervised.layers, api_state))
    return [supervised, *needing]


def billing_line(server: str) -> Fix:
    """Return the fix that keeps Claude Code's conversations from differing in their first line."""
    return Fix(
        id=f"{server}.billing-line",
        symptom="Claude Code's first line changes with each conversation, so no cache is reused.",
        remedy="Replaces that line, which means nothing to the model, with a fixed one.",
        layers=(f"{_HERE}.billing_line:BillingLine",),
    )


def agent_notices(server: str, affects: str = "") -> Fix:
    """Return the fix that keeps an agent's reminders from ending the model's task."""
    return Fix(
        id=f"{server}.agent-notices",
        symptom="A reminder inside a task drops the model's reasoning, and the task is read again.",
        remedy="The gateway joins it to the tool's result before it.",
        affects=affects,
        layers=(f"{_HERE}.agent_notices:AgentNotices",),
    )


def deferred_tools(server: str, affects: str = "") -> Fix:
    """Return the fix that keeps the loading of a tool from moving the prompt."""
    return Fix(
        id=f"{server}.deferred-tools",
        symptom="Loading a deferred tool changes the list of tools, and all is read again.",
        remedy="Shows it to the model where the history refers to it.",
        affects=affects,
        layers=(f"{_HERE}.deferred_tools:DeferredTools",),
    )


def compaction(server: str, affects: str = "", layer: str = "") -> Fix:
    """Return the fix that has an agent's request for a summary reuse the cache."""
    return Fix(
        id=f"{server}.cached-compaction",
        symptom="To compact a conversation, Claude Code and Codex have much of it read again.",
        remedy=(
            "Keeps the model's reasoning in that prompt, and under connect Codex's tools too. "
            "Afterwards, keeps Codex's instructions at the start."
        ),
        affects=affects,
        layers=(layer or f"{_HERE}.compaction:Compaction",),
    )


def responses_api(server: str) -> Fix:
    """Return the fix that serves OpenAI's Responses, for a server that has none."""
    return Fix(
        id=f"{server}.responses-api",
        symptom="There is no /v1/responses, which Codex needs.",
        remedy="The gateway serves it from chat completions.",
        layers=(f"{_HERE}.responses_api:ResponsesApi",),
    )


def request_fields(server: str, affects: str = "") -> Fix:
    """Return the fix for the fields of a chat completion that no server reads."""
    return Fix(
        id=f"{server}.request-fields",
        symptom="allowed_tools lets any tool run, and custom tools and other fields are ignored.",
        remedy="The gateway has each obeyed, or refuses it with 400 and its name.",
        affects=affects,
        layers=(f"{_HERE}.request_fields:RequestFields",),
    )


def reply_shape(server: str, affects: str = "") -> Fix:
    """Return the fix that gives a reply the same fields and whitespace on every server."""
    return Fix(
        id=f"{server}.reply-shape",
        symptom="The whitespace around reasoning and calls differs from server to server.",
        remedy="The gateway drops it, and gives the reasoning as reasoning_content.",
        affects=affects,
        layers=(f"{_HERE}.reply_shape:ReplyShape",),
    )


def image_formats(server: str, affects: str = "") -> Fix:
    """Return the fix for the images that llama.cpp cannot read."""
    return Fix(
        id=f"{server}.image-formats",
        symptom="A WebP image gets 400 or 500.",
        remedy="The gateway converts WebP, AVIF and TIFF to PNG.",
        affects=affects,
        links=("https://github.com/cline/cline/issues/8203",),
        layers=(f"{_HERE}.image_formats:ImageFormats",),
    )


def schema_check(server: str, affects: str = "") -> Fix:
    """Return the fix that checks replies against their schemas."""
    return Fix(
        id=f"{server}.schema-check",
        symptom="A reply or a strict tool's call breaks a keyword that the grammar leaves out.",
        remedy="The gateway checks it, and fails that request with 422.",
        affects=affects,
        layers=(f"{_HERE}.schema_check:SchemaCheck",),
    )


def keep_alive(server: str) -> Fix:
    """Return the fix that gives silent streams signs of life."""
    return Fix(
        id=f"{server}.keep-alive",
        symptom="A stream is silent while it waits, reads a prompt or holds back a tool call.",
        remedy="The gateway sends a sign of life after each 10 s of silence.",
        layers=(f"{_HERE}.keep_alive:KeepAlive",),
    )


def supervision(
    server: str, *, streams: str = "A stream that has begun ends with an error."
) -> Fix:
    """Return the fix that restarts the server. `streams` says what becomes of those."""
    return Fix(
        id=f"{server}.supervision",
        symptom="A crash, a hang or a GPU's error ends the server for everybody.",
        remedy=(
            "The gateway restarts the server, holds new requests and retries those that have "
            f"sent nothing. {streams} A request that kills it twice alone is refused for a time."
        ),
        layers=("fixserve.gateway.supervision:Supervision",),
    )
