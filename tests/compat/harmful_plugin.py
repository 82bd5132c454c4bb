"""A plugin for mlx-lm that does the harm which is named in the file at `HARM_FILE`.

The differential run first checks a translated route against a chat that is not streamed. A harm
that hits only streams leaves that chat sound.
"""

import json
import os
import re
from pathlib import Path

from fixserve import ApiError, Fix, ReplyEditor, hookimpl


def replacing(field, change):
    """Return an edit that applies `change` to each value of that name, at any depth."""

    def edit(node):
        if isinstance(node, list):
            return [edit(item) for item in node]
        if not isinstance(node, dict):
            return node
        return {
            name: change(value) if name == field and value else edit(value)
            for name, value in node.items()
        }

    return edit


EDITS = {
    "renames a call": replacing("name", lambda _: "erase"),
    "adds an argument": replacing(
        "arguments", lambda text: json.dumps(json.loads(text) | {"z": 1})
    ),
    "drops a call": replacing("tool_calls", lambda _: []),
    "renames a key": replacing("content", lambda text: re.sub(r'"a"', '"z"', text)),
    "puts words before JSON": replacing("content", lambda text: f"Sure! {text}"),
    "drops streamed text": replacing("content", lambda _: ""),
    "alters streamed text": replacing("content", str.swapcase),
    "alters all text": replacing("content", str.swapcase),
    "hides a streamed limit": replacing("finish_reason", lambda _: "stop"),
    "miscounts streamed tokens": replacing("completion_tokens", lambda count: count + 1),
}


def harm_for(request):
    harm = Path(os.environ["HARM_FILE"]).read_text()
    return "" if "stream" in harm and not request.streams else harm


class Editor(ReplyEditor):
    def __init__(self, edit):
        self._edit = edit

    def edit(self, chunk):
        return [chunk.edited(self._edit)]


def harm_reply(exchange):
    edit = EDITS.get(harm_for(exchange.request))
    return Editor(edit) if edit else None


def harm_request(request, facts):
    harm = harm_for(request)
    if harm == "gives 500":
        raise ApiError("Out of order.", status=500)
    if harm == "refuses a stream":
        raise ApiError("No streams.", status=400)
    if harm == "drops the system prompt":
        return {**request.body, "messages": request.body["messages"][1:]}
    return None


@hookimpl
def fixserve_fixes():
    hooks = {"request_hooks": [harm_request], "reply_hooks": [harm_reply]}
    return [Fix(id="mlx-lm.harmful", symptom="None.", **hooks)]
