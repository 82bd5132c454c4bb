"""Holds recorded replies to the types of the official clients."""

import json
import re

import anthropic.types
import openai.types.chat
import openai.types.responses
from pydantic import TypeAdapter

# For each route, the type of a whole reply and that of an event.
TYPES = {
    "/v1/chat/completions": (
        openai.types.chat.ChatCompletion,
        openai.types.chat.ChatCompletionChunk,
    ),
    "/v1/messages": (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
    "/v1/messages/count_tokens": (anthropic.types.MessageTokensCount, None),
    "/v1/responses": (openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
}


def _adapter_for(kinds, event):
    """Return the validator of the union's member with the event's type, which names a bad field."""
    members = getattr(getattr(kinds, "__origin__", kinds), "__args__", ())
    named = (m for m in members if event["type"] in m.model_fields["type"].annotation.__args__)
    return TypeAdapter(next(named, kinds))


def validate(requests):
    """Return how many replies and events were valid. The types leave out pings and errors."""
    count = 0
    for seen in (each for each in requests if each.status == 200 and each.path in TYPES):
        whole, of_events = TYPES[seen.path]
        if not seen.body.get("stream"):
            whole.model_validate_json(seen.reply, strict=True)
            count += 1
        for data in re.findall(rb"^data: ?(\{.*)$", seen.reply, re.M):
            event = json.loads(data)
            if event.get("type") != "ping" and "error" not in event:
                _adapter_for(of_events, event).validate_json(data, strict=True)
                count += 1
    return count
