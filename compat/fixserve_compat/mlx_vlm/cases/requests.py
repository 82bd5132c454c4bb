"""Cases with requests that end the server, fail a neighbour, or are misread."""

from pathlib import Path
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.mlx_lm.inside.faults import ARMED
from fixserve_compat.mlx_vlm import faults
from fixserve_compat.mlx_vlm.cases.serving import beside
from fixserve_compat.mlx_vlm.serving import ask, question, serve, tiny_gemma
from fixserve_compat.workloads.choices import gives_n_choices
from fixserve_compat.workloads.images import data_url, png
from fixserve_compat.workloads.requests import APPLE, refused, require, words

# The inputs that end mlx-lm's server or that it refuses, each with the parameter that is at fault.
INPUTS: list[tuple[dict[str, Any], str | None]] = [
    ({"top_k": 100000, "temperature": 0.7}, None),
    ({"stop": [1]}, "stop"),
    ({"stop": 5}, "stop"),
    ({"xtc_probability": 0.5, "xtc_threshold": 0.9, "temperature": 0.7}, None),
    ({"messages": []}, "messages"),
    ({"response_format": {"type": "yaml"}}, "response_format"),
    ({"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}}, "response_format"),
    ({"top_k": -1, "temperature": 0.7}, None),
    ({"max_tokens": -1, "logit_bias": {"2": 100}}, None),
    ({"max_tokens": None, "logit_bias": {"2": 100}}, None),
    ({"temperature": None}, None),
    ({"seed": -1, "temperature": 0.7}, None),
    ({"logprobs": True}, None),
    # The server computes none without --top-logprobs-k.
    ({"logprobs": True, "top_logprobs": 20}, "top_logprobs"),
    ({"logit_bias": {"9999999": 5}}, "logit_bias"),
    ({"logit_bias": {"9999999": 5}, "stream": True}, "logit_bias"),
]


def inputs_that_end_mlx_lm(lab: Lab) -> Evidence:
    """Each input that ends mlx-lm's server is sent while another request streams."""
    neighbour = question(lab, words(5), max_tokens=60)
    with serve(lab, prepare=(faults.inject, "none")) as server:
        right = require(ask(server, neighbour)).text.strip()
        (lab.directory / ARMED).touch()
        bodies = [question(lab, "Hi", max_tokens=2) | change for change, _ in INPUTS]
        first, *replies = beside(server, neighbour, bodies)
        yield Check(
            "the neighbour gets its answer", first.ok and first.text.strip() == right, str(first)
        )
        for (change, param), reply in zip(INPUTS, replies, strict=True):
            if param:
                yield refused(f"{change} gets 400 naming {param}", reply, param)
            else:
                yield Check(f"{change} is served", reply.ok, str(reply))
        empty = ask(server, question(lab, "", max_tokens=2))
        yield Check("an empty message is served or refused", empty.status in (200, 400), str(empty))
        after = ask(server, neighbour | {"max_tokens": 2})
        yield Check("the next request is served", after.ok, str(after))


def unknown_model(lab: Lab) -> Evidence:
    """A request names a model that does not exist, while another streams."""
    neighbour = question(lab, words(5), max_tokens=20)
    with serve(lab, prepare=(faults.inject, "none")) as server:
        (lab.directory / ARMED).touch()
        first, reply = beside(server, neighbour, [neighbour | {"model": "/no/such/model"}])
        yield Check("it gets 404", reply.status == 404, str(reply))
        yield Check("the neighbour is served", first.ok, str(first))
        loaded = server.get("/health").events[0]["loaded_model"]
        yield Check.equal("the model stays loaded", loaded, neighbour["model"])


def penalty_names(lab: Lab) -> Evidence:
    """Each penalty, under each of its names, has to bar a word of the prompt."""
    body = question(lab, "One apple", max_tokens=1, logit_bias={str(APPLE): 12})
    with serve(lab) as server:
        require(ask(server, body))
        for name in ("repeat", "repetition", "presence", "frequency"):
            reply = ask(server, body | {f"{name}_penalty": 20})
            yield Check(
                f"{name}_penalty bars it", reply.ok and "apple" not in reply.text, str(reply)
            )


def _blank_png(width: int, height: int) -> bytes:
    return png(width, height, bytes((1 + (width + 7) // 8) * height), bits=1)


def bad_images(lab: Lab) -> Evidence:
    """Requests have images that are cut short, are no images at all, or are huge."""
    whole = Path(tiny_gemma(lab), "square.png").read_bytes()
    images = {
        "cut short": data_url(whole[: len(whole) // 2]),
        "text": data_url(b"not an image"),
        "bad base64": "data:image/png;base64,@@@=a",
        "no such file": "no-such-file.png",
        "65 megapixels": data_url(_blank_png(8100, 8100)),
        "400 megapixels": data_url(_blank_png(20000, 20000)),
    }
    with serve(lab) as server:
        for number, (name, url) in enumerate(images.items()):
            reply = ask(server, question(lab, "Hi", url, stream=number % 2 == 1))
            yield refused(f"{name} gets 400", reply, "messages")
        reply = ask(server, question(lab, "Hi", "square.png"))
        yield Check("a sound one is served", reply.ok, str(reply))


def stop_strings(lab: Lab) -> Evidence:
    """A stop string begins and ends inside a token."""
    body = question(lab, "Hi", max_tokens=10, repetition_penalty=1.5)
    with serve(lab) as server:
        text = require(ask(server, body)).text.strip()
        space = text.index(" ", 12)
        stop = text[space - 2 : space + 3]
        before = text.partition(stop)[0].strip()
        for stream in (False, True):
            reply = ask(server, body | {"stop": ["never", stop], "stream": stream})
            yield Check.equal(f"stream {stream}: the text before it", reply.text.strip(), before)


def several_choices(lab: Lab) -> Evidence:
    """Chats ask for `n` choices, streamed and not."""
    with serve(lab, gateway=True) as server:
        yield from gives_n_choices(
            lambda **settings: ask(server, question(lab, "Hi", **settings)),
            reads_seeds=lab.environment.version != "0.4.3",
        )


CASES = [
    Case("mlx-vlm.choices", several_choices),
    Case("mlx-vlm.request-checks", inputs_that_end_mlx_lm),
    Case("mlx-vlm.request-checks", penalty_names),
    Case("mlx-vlm.model-swap", unknown_model),
    Case("mlx-vlm.image-guard", bad_images),
    Case("mlx-vlm.stop-strings", stop_strings),
]
