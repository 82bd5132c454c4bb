"""No server answers with 200 as if a user's image or sound were not there, or were another."""

import base64
import io
import json
import wave

import image_faults
import pytest
from tiers import slow

from fixserve_compat.agents.helper import CHAT, MESSAGES, RESPONSES
from fixserve_compat.agents.scripted import scripted_model, serve
from fixserve_compat.mlx_lm.architectures import VARIABLES
from fixserve_compat.mlx_vlm import serving as mlx_vlm
from fixserve_compat.mlx_vlm.architectures import tiny_family
from fixserve_compat.workloads.images import data_url, stripes
from fixserve_compat.workloads.requests import require, same_answer, words

URL = data_url(stripes(1))
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": URL}},
    RESPONSES: {"type": "input_image", "image_url": URL},
    MESSAGES: {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]},
    },
}
CALL = {"name": "look", "arguments": "{}"}


def sound(pitch):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes(bytes(pitch * index % 256 for index in range(8000)))
    data = base64.b64encode(file.getvalue()).decode()
    return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}


def from_the_user(route, *parts):
    text = {"type": "input_text" if route == RESPONSES else "text", "text": words(12)}
    messages = [{"role": "user", "content": [*parts, text]}]
    if route == RESPONSES:
        return {"input": messages, "max_output_tokens": 20}
    return {"messages": messages, "max_tokens": 20}


def from_a_tool(route):
    asked = {"role": "user", "content": "Look."}
    image = [IMAGES[route]]
    if route == RESPONSES:
        call = {"type": "function_call", "call_id": "a", **CALL}
        result = {"type": "function_call_output", "call_id": "a", "output": image}
        return {"input": [asked, call, result], "max_output_tokens": 20}
    if route == MESSAGES:
        use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        call = {"role": "assistant", "content": [use]}
        returned = {"type": "tool_result", "tool_use_id": "a", "content": image}
        result = {"role": "user", "content": [returned]}
    else:
        calls = [{"id": "a", "type": "function", "function": CALL}]
        call = {"role": "assistant", "content": "", "tool_calls": calls}
        result = {"role": "tool", "tool_call_id": "a", "content": image}
    return {"messages": [asked, call, result], "max_tokens": 20}


@pytest.mark.parametrize(
    "name", ["mlx-vlm", slow("mlx-lm"), "llama-cpp@0.3.16", slow("llama-server@9222")]
)
def test_a_model_that_reads_only_text_refuses_a_users_media_and_notes_a_tools(testbed, name):
    server, _, version = name.partition("@")
    model = scripted_model({"": "Fine.", "left out": "Noted."})
    video = {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}
    by_id = {"type": "input_image", "file_id": "file-1"}
    refused = [*IMAGES.items(), (CHAT, sound(1)), (CHAT, video)]
    refused += [(RESPONSES, sound(1)), (RESPONSES, by_id)]
    wrong = []
    with testbed(version, server).patched() as lab, serve(lab, model) as live:
        for route, part in refused:
            # llama-server refuses sounds and videos itself, some with 500.
            is_its_own = server == "llama-server" and (route, part) not in IMAGES.items()
            statuses = (400, 500) if is_its_own else (400,)
            for stream in (False, True):
                body = {"model": "default_model", "stream": stream, **from_the_user(route, part)}
                if (reply := live.post(route, body)).status not in statuses:
                    wrong.append((route, part["type"], stream, str(reply)))
        for route in IMAGES:
            reply = live.post(route, {"model": "default_model", **from_a_tool(route)})
            if "Noted." not in json.dumps(reply.events):
                wrong.append((route, "from a tool", reply.events))
    assert not wrong, "\n".join(map(str, wrong))


@pytest.mark.parametrize("version", [slow("0.4.3"), "0.8.6"])
def test_mlx_vlm_refuses_audio_for_a_model_that_only_sees(testbed, version):
    with testbed(version, "mlx-vlm").patched() as lab, mlx_vlm.serve(lab) as server:
        reply = server.post(
            CHAT, {"model": mlx_vlm.tiny_gemma(lab), **from_the_user(CHAT, sound(1))}
        )
    assert (reply.status, reply.error["code"]) == (400, "unsupported_media")


@pytest.mark.full
def test_mlx_vlm_keeps_two_sounds_apart_with_an_injected_audio_tower(testbed):
    def ask(server, *sounds):
        settings = {"model": model, "temperature": 0, "logprobs": True, "max_tokens": 4}
        return server.post(CHAT, from_the_user(CHAT, *sounds) | settings)

    with testbed("0.8.6", "mlx-vlm").patched() as lab:
        model = tiny_family(lab, "qwen3_5")
        options = {"model": model, "prepare": (image_faults.give_mlx_vlm_ears, "qwen3_5")}
        with mlx_vlm.serve(lab, variables=VARIABLES | {"APC_ENABLED": "0"}, **options) as server:
            low, high = (require(ask(server, sound(pitch))) for pitch in (1, 77))
        cache = {"APC_ENABLED": "1", "APC_DISK_ENABLED": "0"}
        with mlx_vlm.serve(lab, variables=VARIABLES | cache, **options) as server:
            replies = [ask(server, sound(pitch)) for pitch in (1, 77, 77)]
            both = ask(server, sound(1), sound(77))
    assert not same_answer("", low, high).holds
    for reply, expected in zip(replies, (low, high, high), strict=True):
        assert same_answer("", reply, expected).holds
    assert replies[2].cached_tokens > 0
    assert both.status == 400


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.6.17", "0.8.6"])
def test_mlx_vlm_sees_the_new_content_of_an_images_file(testbed, version):
    with testbed(version, "mlx-vlm").patched() as lab, mlx_vlm.serve(lab) as server:
        file = lab.directory / "screenshot.png"
        replies = []
        for shade in (1, 77):
            file.write_bytes(stripes(shade))
            replies.append(
                mlx_vlm.ask(server, mlx_vlm.question(lab, "Hi", str(file), logprobs=True))
            )
        body = mlx_vlm.question(lab, "Hi", data_url(stripes(77)), logprobs=True)
        expected = mlx_vlm.ask(server, body)
    assert not same_answer("", require(replies[0]), expected).holds
    assert same_answer("", replies[1], expected).holds
