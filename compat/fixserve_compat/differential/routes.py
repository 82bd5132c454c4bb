"""Says which API a route belongs to."""

import re

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"
RESPONSES = "/v1/responses"
INPUT_TOKENS = "/v1/responses/input_tokens"
# The gateway serves these on every server, also on one that lacks them.
ALWAYS_SERVED = (MESSAGES, COUNT_TOKENS, RESPONSES)

_TRANSLATED = re.compile(r"(/v1)?/(messages(/count_tokens)?|responses(/input_tokens)?)")


def api_of(route: str) -> str:
    """Return "anthropic", "responses", "chat", "text" or "other"."""
    if "/messages" in route:
        return "anthropic"
    if "/responses" in route:
        return "responses"
    if "/chat/" in route or route == "/apply-template":
        return "chat"
    if route.endswith(("/completion", "/completions")):
        return "text"
    return "other"


def is_translated(route: str) -> bool:
    """Return whether the gateway may answer this route from a chat completion."""
    return bool(_TRANSLATED.fullmatch(route))


def only_counts(route: str) -> bool:
    """Return whether the route counts a prompt's tokens and generates none."""
    return route.endswith("_tokens")


def generates(route: str) -> bool:
    """Return whether the model writes a reply on this route."""
    return api_of(route) != "other" and not only_counts(route) and route != "/apply-template"
