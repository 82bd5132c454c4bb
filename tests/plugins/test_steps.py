"""The gateway's one shape of step, without a server."""

import asyncio
import json
import sys

import pytest

from fixserve import Fix
from fixserve.gateway.backend import Layer
from fixserve.gateway.chain import with_layers_checked
from fixserve.gateway.json_bodies import JsonBody
from fixserve.gateway.request import GatewayRequest, RequestState
from fixserve.gateway.steps import Reply, Step, StoppableReader
from fixserve.host.selection import Decision


def new_request():
    return GatewayRequest(RequestState(1), "/v1/completions", "/v1/completions", [], {})


class Noting(Step):
    def __init__(self, name, log):
        self.name, self.log = name, log

    async def relay(self, request, call_next):
        try:
            async for chunk in call_next(request):
                yield chunk
        finally:
            self.log.append(self.name)


class OneChunkThenSilence(Noting):
    async def relay(self, request, call_next):
        try:
            yield request.chunk(b"first")
            await asyncio.Event().wait()
        finally:
            self.log.append(self.name)


class NeverApplies(Step):
    def applies_to(self, request):
        return False


def test_a_reply_that_is_left_closes_its_steps_from_the_inside_out():
    log, request = [], new_request()
    steps = [Noting("outer", log), NeverApplies(), Noting("inner", log)]

    async def leave_early():
        async with Reply([*steps, OneChunkThenSilence("server", log)], request) as reply:
            async for _ in reply:
                break
        return list(log)

    assert asyncio.run(leave_early()) == ["server", "inner", "outer"]
    assert request.state.steps_taken == ["Noting", "Noting", "OneChunkThenSilence"]


def test_a_stop_ends_a_wait_but_does_not_hide_that_the_client_has_left():
    async def read(also_cancel):
        log = []
        reader = StoppableReader(Reply([OneChunkThenSilence("server", log)], new_request()))
        loop = asyncio.get_running_loop()
        loop.call_soon(reader.stop)
        if also_cancel:
            loop.call_soon(asyncio.current_task().cancel)
        return [chunk async for chunk in reader], log

    assert asyncio.run(read(also_cancel=False)) == ([b"first"], ["server"])
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(read(also_cancel=True))


@pytest.mark.parametrize(
    "data",
    [
        b'{"prompt": "\\ud83d", "seed": 123456789012345678901234567890, "top_p": NaN}',
        b' {"prompt": "\xc3\xa9", "seed": 123456789012345678901234567890}',
        b"{}",
    ],
)
def test_a_changed_body_keeps_every_other_value(data):
    body = JsonBody(data)
    assert body.encode(dict(body.fields)) is data
    for changes in ({"n": 1}, {"prompt": "other"}, {"stop": "\ud83d"}):
        expected = json.dumps(json.loads(data) | changes, sort_keys=True)
        assert (
            json.dumps(json.loads(body.encode(body.fields | changes)), sort_keys=True) == expected
        )


class Pushing(Layer):
    async def relay(self, call, sink, onward):
        await onward(call, sink)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [("pushing:Pushing", "must yield the chunks"), ("pushing:Gone", "cannot be imported")],
)
def test_a_fix_whose_layer_cannot_run_is_skipped_with_the_reason(layer, reason, monkeypatch):
    monkeypatch.setitem(sys.modules, "pushing", sys.modules[Pushing.__module__])
    decision = with_layers_checked(Decision(Fix(id="a.b", symptom="", layers=[layer]), "on"))
    assert decision.state == "skipped"
    assert reason in decision.reason
