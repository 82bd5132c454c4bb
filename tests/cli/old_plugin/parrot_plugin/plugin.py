"""The plugin's hooks, with its wraps, its request and reply hooks, and its case."""

import os
from functools import partial
from pathlib import Path

from fixserve import (
    CallFormat,
    Fix,
    ReplyEditor,
    RequestError,
    Seam,
    Server,
    Wrap,
    current_exchange,
    hookimpl,
    record,
    refusal,
    set_note,
)
from fixserve.host.activation import pipeline_of, status
from fixserve.private_socket import FOR_HTTP_SERVER, FOR_UVICORN
from fixserve.progress import computing
from fixserve.protocol.events import Finish, Text
from fixserve.serving.asgi import AsgiAdapter
from fixserve.serving.http_server import HttpServerAdapter
from fixserve_compat import Case, Check, Evidence, Lab, Upstream
from parrot_plugin import inside
from parrot_plugin.parrot.fixes import steps

CHAT = "/v1/chat/completions"


class Adapter(HttpServerAdapter):
    routes = (CHAT,)


class AsgiParrot(AsgiAdapter):
    routes = (CHAT,)


def spell(wrapped, instance):
    return wrapped().replace("helo", "hello")


def tell_the_limit(wrapped, model, text):
    words = wrapped(text)
    if words != ["limit"]:
        return words
    record("parrot.wraps", "repaired", "told the limit")
    set_note("parrot.wraps", "Tells limits.")
    return [str(current_exchange().request.limit)]


def break_the_greeting(wrapped, instance):
    return "for another release"


def be_polite(request, facts):
    if not request.is_chat:
        return None
    text = request.body["messages"][-1]["content"]
    if text == "rude":
        raise RequestError("messages", "Be polite.")
    if text == "ruder":
        raise refusal("parrot.hooks", "messages", "Be more polite.")
    if text == "facts":
        told = f"{request.streams} {facts.vocabulary_size} {facts.context_size}"
        return {**request.body, "messages": [{"role": "user", "content": told}]}
    return None


class Shout(ReplyEditor):
    """Writes the text in capitals. It holds back the end of a stream until `finish`."""

    def __init__(self):
        self.held = []

    def edit(self, chunk):
        text = "".join(event.text for event in chunk.events if isinstance(event, Text))
        has_ended = any(isinstance(event, Finish) for event in chunk.events)
        if text:
            return [chunk.edited(partial(with_text, text.upper()))]
        if has_ended or self.held:
            self.held.append(chunk)
            return []
        return [chunk]

    def finish(self):
        return self.held


def with_text(text, reply):
    (choice,) = reply["choices"]
    name = "message" if "message" in choice else "delta"
    return {**reply, "choices": [{**choice, name: {**choice[name], "content": text}}]}


def shout_if(field):
    return lambda exchange: Shout() if exchange.request.body.get(field) else None


def refuse_on_the_added_route(request, facts):
    if "cracker" in request.body:
        raise RequestError("cracker", "No crackers.")


def misspelt_greeting(lab: Lab) -> Evidence:
    """The greeting lacks a letter."""
    yield Check("the greeting is spelt right", lab.call(inside.greet) == "hello", "")
    with lab.serve(prepare=(inside.end_with, "?")) as server:
        reply = server.chat([{"role": "user", "content": "ready"}])
        yield Check("the server is prepared", reply.text == "ready?", str(reply))


@hookimpl
def fixserve_servers():
    adapter = Adapter(partial(pipeline_of, "parrot"), status)
    parrot = Server(
        name="parrot",
        distribution="parrot",
        package="parrot",
        serving_module="parrot",
        launch=["-m", "parrot"],
        oldest="0.5",
        newest_tested="1.0",
        wraps=[Wrap("parrot:Handler.do_POST", adapter.do_post)],
        optional_wraps=[Wrap("parrot:Handler.do_GET", adapter.do_get)],
        gateway_wraps=[FOR_HTTP_SERVER, Wrap("parrot:Model.step", computing), FOR_UVICORN],
        backend="parrot_plugin.gateway:ParrotBackend",
    )
    native = Server(name="macaw", program="macaw", backend="fixserve.gateway.backend:Backend")
    app = Server(name="cage", package="cage", app_pythons=lambda: [Path(os.environ["CAGE_PYTHON"])])
    return [parrot, native, app]


@hookimpl
def fixserve_fixes():
    supervision = ["fixserve.gateway.supervision:Supervision"]
    return [
        Fix(
            id="parrot.wraps",
            symptom="The greeting is misspelt.",
            remedy="Spells it.",
            affects="<2",
            links=["https://example.com/1"],
            seams=[Seam("parrot:Model.ending")],
            wraps=[
                Wrap("parrot:greeting", spell),
                Wrap("parrot:Model.words_of", tell_the_limit, parameters=["text"]),
                Wrap("parrot:greeting", break_the_greeting, versions="<1"),
            ],
            on_any_release=True,
        ),
        Fix(
            id="parrot.hooks",
            symptom="It is rude and quiet.",
            request_hooks=[be_polite],
            reply_hooks=[shout_if("loud_inside")],
            serving=True,
            setting="penalty_window",
            notice=lambda settings: f"a window of {settings.penalty_window}",
        ),
        steps.FIX.frozen(),
        Fix(id="parrot.supervision", symptom="It dies.", layers=supervision),
        Fix(
            id="parrot.layer",
            symptom="It lacks a route and a model.",
            requires=["parrot.supervision"],
            layers=["parrot_plugin.gateway:Perch"],
            request_hooks=[refuse_on_the_added_route],
            reply_hooks=[shout_if("loud_outside")],
        ),
        Fix(id="parrot.unwanted", symptom="None.", seams=[Seam("parrot:greeting")]),
        Fix(id="macaw.supervision", symptom="It dies.", layers=supervision),
    ]


@hookimpl
def fixserve_call_formats():
    return [CallFormat("((", "))", lambda text: [{"name": "peek", "arguments": {"depth": text}}])]


@hookimpl
def fixserve_cases():
    return [Case("parrot.wraps", misspelt_greeting, injected=True, versions=">=1")]


@hookimpl
def fixserve_upstreams():
    return [
        Upstream("parrot", "1.0", pip=["parrot==1.0"], conda=[], latest=["parrot"]),
        Upstream("macaw", "3.0", pip=["macaw==3.0"], build=lambda pip: "macaw"),
    ]
