"""The pipeline inside an ASGI application, with the hooks that the toy server's tests use."""

import asyncio
import json

import pytest
from toy_plugin import HOOKS

from fixserve import ApiError, Fix
from fixserve.serving.asgi import AsgiAdapter
from fixserve.serving.pipeline import Pipeline


class Adapter(AsgiAdapter):
    routes = ("/v1/completions", "/v1/messages")

    def admits(self, authorization):
        return authorization != b"wrong"


async def app(scope, receive, send):
    body = json.loads((await receive())["body"])
    kind = b"text/event-stream" if body.get("stream") else b"application/json"
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", kind)]})
    for word in body["prompt"].split() if body.get("stream") else ():
        if word == "raise":
            raise ApiError("It broke.", status=503)
        event = b"data: %s\r\n\r\n" % json.dumps({"choices": [{"text": word}]}).encode()
        for half in (event[:9], event[9:]):
            await send({"type": "http.response.body", "body": half, "more_body": True})
    whole = json.dumps({"choices": [{"text": body["prompt"]}]}).encode()
    await send({"type": "http.response.body", "body": b"" if body.get("stream") else whole})


def ask(path="/v1/completions", method="POST", key=b"", **body):
    sent, pipeline = [], Pipeline([Fix(id="toy.hooks", symptom="", **HOOKS)])

    async def receive():
        return {"body": json.dumps(body).encode()}

    async def send(message):
        sent.append(message)

    scope = {"method": method, "path": path, "headers": [(b"authorization", key)]}
    asyncio.run(Adapter(lambda: pipeline, lambda: {"a": 1}).serve(app, scope, receive, send))
    assert [message.get("more_body", False) for message in sent[1:]].count(False) == 1
    data = b"".join(message["body"] for message in sent[1:])
    assert int(dict(sent[0]["headers"]).get(b"content-length", len(data))) == len(data)
    return sent[0]["status"], data.decode()


def test_hooks_edit_a_whole_reply_and_a_stream():
    options = {"prompt": "go", "ask": True, "loud": True}
    assert ask(**options) == (200, '{"choices":[{"text":"PLEASE GO"}]}')
    events = "".join(f'data: {{"choices":[{{"text":"{word}"}}]}}\n\n' for word in ("PLEASE", "GO"))
    assert ask(**options, stream=True) == (200, events)


def test_a_stream_that_no_hook_wants_keeps_its_bytes():
    assert ask(prompt="go", stream=True) == (200, 'data: {"choices": [{"text": "go"}]}\r\n\r\n')


@pytest.mark.parametrize(
    ("prompt", "status"), [("rude", 400), ("raise", 503), ("taboo", 422), ("a b raise", 200)]
)
def test_an_error_has_its_status_until_the_stream_has_begun(prompt, status):
    answer = ask(prompt=prompt, stream=True, loud=True)
    assert (answer[0], '"error"' in answer[1]) == (status, True)


def test_errors_are_in_the_dialect_of_their_route():
    assert json.loads(ask("/v1/messages", prompt="rude")[1])["type"] == "error"
    assert "\nevent: error\ndata: " in ask("/v1/messages", prompt="a raise", stream=True)[1]


def test_nothing_of_fixserves_runs_without_the_key():
    assert ask("/fixserve/status", "GET") == (200, '{"a": 1}')
    assert ask("/fixserve/status", "GET", b"wrong")[0] == 401
    assert ask(key=b"wrong", prompt="rude")[0] == 200
