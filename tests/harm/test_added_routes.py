"""The routes that the gateway adds are guarded, and see images, as the server's own do."""

import base64
from pathlib import Path

import pytest

from fixserve_compat.agents.cases.common import asking
from fixserve_compat.agents.helper import CHAT, GREETING, MESSAGES, RESPONSES, Asker, user
from fixserve_compat.mlx_vlm import serving as mlx_vlm
from fixserve_compat.mlx_vlm.tiny import IMAGES

pytestmark = pytest.mark.full
COUNT = f"{MESSAGES}/count_tokens"


def test_they_need_the_servers_key_in_either_header(labs):
    with asking(labs("llama-cpp"), "--api_key", "secret") as ask:
        for headers, status in (
            ({}, 401),
            ({"x-api-key": "wrong"}, 401),
            ({"x-api-key": "secret"}, 200),
            ({"Authorization": "Bearer secret"}, 200),
        ):
            ask.server.headers = {"Content-Type": "application/json", **headers}
            statuses = [ask(route, "Hi").reply.status for route in (MESSAGES, COUNT, RESPONSES)]
            assert statuses == [status] * 3, headers
        kept = ask(RESPONSES, "Hi").last["id"]
        ask.server.headers.pop("Authorization")
        for name in (kept, "resp_none"):  # nor does a stranger learn which are stored
            assert ask(RESPONSES, "Hi", previous_response_id=name).reply.status == 401


def test_on_mlx_lm_they_take_large_bodies_and_can_be_turned_off(labs):
    lab = labs("mlx-lm")
    with asking(lab, variables=lab.without("mlx-lm.responses-api")) as ask:
        assert ask(RESPONSES, "Hi").reply.status == 404
        image = {"type": "image", "source": {"type": "base64", "data": "A" * 9 * 2**20}}
        use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": [image]}
        turns = [user("Hi"), {"role": "assistant", "content": [use]}, user([result])]
        assert ask(MESSAGES, turns).finish == "stop"  # with a note in place of the image
        assert ask(MESSAGES, [user([image])]).reply.status == 400
        assert ask(MESSAGES, "Hi").text == GREETING


@pytest.mark.parametrize("version", ["0.4.3", "0.8.6"])
def test_an_image_is_seen_in_each_api(labs, version):
    lab = labs("mlx-vlm", version)
    model, settings = mlx_vlm.tiny_gemma(lab), {"max_tokens": 8, **mlx_vlm.GREEDY_WORDS}
    with mlx_vlm.serve(lab, gateway=True) as server:
        ask, texts = Asker(server, model), set()
        for name in IMAGES:
            data = base64.b64encode(Path(model, name).read_bytes()).decode()
            source = {"type": "base64", "media_type": "image/png", "data": data}
            blocks = [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]
            chat = ask(CHAT, mlx_vlm.question(lab, "What?", name)["messages"], **settings)
            said = ask(MESSAGES, [user(blocks)], **settings)
            assert said.text == chat.text
            texts.add(said.text)
    assert len(texts) > 1


def test_a_count_is_no_failure_of_mlx_vlm(labs):
    with asking(labs("mlx-vlm")) as ask:
        counted = ask(COUNT, "Hi").reply.events[0]["input_tokens"]
        assert counted == ask(MESSAGES, "Hi").usage.prompt
        log = ask.server.process.log()
        assert ("Request completed" in log, "Request failed" in log) == (True, False)
        assert "Traceback" not in log
