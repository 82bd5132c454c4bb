"""The toy server's plugin, with a fix of each shape. `TOY_FIXES` names those that it declares."""

import os
from functools import partial

from fixserve import (
    ApiError,
    Fix,
    ReplyEditor,
    RequestError,
    Server,
    Wrap,
    hookimpl,
    private_socket,
    record,
)
from fixserve.gateway.backend import Layer
from fixserve.host.activation import pipeline_of, status
from fixserve.protocol.events import Text
from fixserve.protocol.paths import replaced
from fixserve.serving.http_server import HttpServerAdapter


def be_polite(request, facts):
    if request.body.get("prompt") == "rude":
        raise RequestError("prompt", "Be polite.")
    return (
        {**request.body, "prompt": f"please {request.body['prompt']}"}
        if "ask" in request.body
        else None
    )


class Shout(ReplyEditor):
    """It holds each event back until the next has come."""

    def __init__(self):
        self.held = []

    def edit(self, chunk):
        text = "".join(event.text for event in chunk.events if isinstance(event, Text))
        if "taboo" in text:
            raise ApiError("That is taboo.", status=422)
        loud = chunk.edited(lambda reply: replaced(reply, ("choices", 0, "text"), text.upper()))
        if chunk.is_whole:
            return [loud]
        due, self.held = self.held, [loud]
        return due

    def finish(self):
        return self.held


def shout(exchange):
    return Shout() if exchange.request.body.get("loud") else None


class Mark(Layer):
    async def relay(self, request, call_next):
        record(self.fix_id, "repaired", "marked a prompt")
        name = self.fix_id.partition(".")[2]
        async for chunk in call_next(
            request.with_fields(prompt=f"{request.body['prompt']} {name}")
        ):
            yield chunk


def add_word(wrapped, _, prompt):
    record("toy.mixed", "repaired", "added a word")
    return [*wrapped(prompt), "wrapped"]


HOOKS = {"request_hooks": [be_polite], "reply_hooks": [shout]}
MARK = ["toy_plugin:Mark"]
FIXES = {
    "supervision": {"layers": ["fixserve.gateway.supervision:Supervision"]},
    "inside": HOOKS,
    "outside": {**HOOKS, "layers": ["fixserve.gateway.backend:Layer"]},
    "first": {"layers": MARK},
    "second": {"layers": MARK},
    "mixed": {"layers": MARK, "wraps": [Wrap("toy_server:words_of", add_word)]},
    "misfit": {**HOOKS, "layers": MARK, "wraps": [Wrap("toy_server:gone", add_word)]},
    "idle": {},
}


class Adapter(HttpServerAdapter):
    routes = ("/v1/completions",)


@hookimpl
def fixserve_servers():
    adapter = Adapter(partial(pipeline_of, "toy"), status)
    wraps = [
        Wrap("toy_server:Handler.do_GET", adapter.do_get),
        Wrap("toy_server:Handler.do_POST", adapter.do_post),
    ]
    return [
        Server(
            name="toy",
            distribution="toy_server",
            package="toy_server",
            launch=["-m", "toy_server"],
            backend="fixserve.gateway.backend:Backend",
            wraps=wraps,
            gateway_wraps=[private_socket.FOR_HTTP_SERVER],
        )
    ]


@hookimpl
def fixserve_fixes():
    names = ["idle", *os.environ["TOY_FIXES"].split()]
    return [Fix(id=f"toy.{name}", symptom="None.", **FIXES[name]) for name in names]
