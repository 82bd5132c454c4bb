"""Cases of chats with images, through a real projector. `input_ids` hold nothing of an image."""

from contextlib import AbstractContextManager
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab, LiveServer, Reply
from fixserve_compat.llama_cpp import inside
from fixserve_compat.llama_cpp.serving import serve, tiny_gguf
from fixserve_compat.workloads.image_formats import sees_each_format
from fixserve_compat.workloads.images import with_image
from fixserve_compat.workloads.requests import refused, require, words

SHADES = (1, 77)
_QUESTION = f"What is this? {words(80)}"
_GREEDY: dict[str, Any] = {"max_tokens": 10, "temperature": 0, "repeat_penalty": 1.0}
_UNPATCHED = {"FIXSERVE_DISABLE": "*"}
# The older releases' llama.cpp does not know the projector.
_WITH_THE_PROJECTOR = ">=0.3.38"


def serve_with_images(
    lab: Lab, *flags: object, chat_format: str = "qwen2.5-vl", **options: Any
) -> AbstractContextManager[LiveServer]:
    projector = ("--clip_model_path", tiny_gguf("mmproj"), "--chat_format", chat_format)
    return serve(lab, *projector, *flags, **options)


def ask_about(server: LiveServer, shade: int, **settings: Any) -> Reply:
    message = with_image({"role": "user", "content": _QUESTION}, shade, 320)
    return server.chat([message], **_GREEDY, **settings)


def _replies_when_unpatched(lab: Lab, kind: str) -> list[str]:
    with serve_with_images(lab, kind=kind, variables=_UNPATCHED) as server:
        texts = [require(ask_about(server, shade)).text for shade in SHADES]
    if texts[0] == texts[1]:
        raise RuntimeError("the model does not tell the images apart")
    return texts


def decode_fails_after_an_image(lab: Lab) -> Evidence:
    """The hybrid model's fourth token fails once, and so does the text that follows the image."""
    expected = _replies_when_unpatched(lab, "deltanet")
    with serve_with_images(lab, kind="deltanet", prepare=(inside.fail_once,)) as server:
        for place, calls_before in (("the prompt", 1), ("the reply", 5)):
            texts = []
            for shade in SHADES:
                (lab.directory / inside.ARMED).write_text(str(calls_before))
                texts.append(ask_about(server, shade).text)
                if (lab.directory / inside.ARMED).exists():
                    raise RuntimeError("no decode failed")
            yield Check.equal(f"after a failure in {place}, each image is seen", texts, expected)


def text_after_an_image(lab: Lab) -> Evidence:
    """A later text has the tokens that the handler leaves in an image's place."""
    opening = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\n"
    question = {"role": "user", "content": _QUESTION}
    chat = [{"role": "system", "content": "S"}, with_image(question, 1, 320)]
    prompt = f"{opening}<|vision_start|>{'<|endoftext|>' * 10}{words(5)}"
    with serve_with_images(lab) as server:
        cold = require(server.complete(prompt, **_GREEDY)).text
        require(server.chat(chat, **_GREEDY))
        again = server.complete(prompt, **_GREEDY).text
        yield Check.equal("it is not answered from the image in the context", again, cold)
    with serve_with_images(lab, "--cache", True) as server:
        require(server.chat(chat, **_GREEDY))
        require(server.complete("Something else", **_GREEDY))
        again = server.complete(prompt, **_GREEDY).text
        yield Check.equal("nor from one that --cache has saved", again, cold)


def media_that_the_model_never_gets(lab: Lab) -> Evidence:
    """A user sends an image and a sound to a model that reads only text."""
    sound = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
    question = {"role": "user", "content": "What is this?"}
    with serve(lab) as server:
        reply = server.chat([with_image(question, 1)], **_GREEDY)
        yield refused("a user's image gets 400", reply, "messages")
        reply = server.chat([{"role": "user", "content": [sound]}], **_GREEDY)
        yield refused("so does a sound", reply, "messages")


def other_formats(lab: Lab) -> Evidence:
    """The images are in WebP and TIFF."""
    with serve_with_images(lab, gateway=True) as server:
        yield from sees_each_format(server, **_GREEDY)


def chat_without_a_projector(lab: Lab) -> Evidence:
    """These releases cannot load the projector, so this only shows that the server answers."""
    with serve(lab, gateway=True) as server:
        reply = server.chat([{"role": "user", "content": _QUESTION}], **_GREEDY)
    yield Check("it answers", reply.ok, str(reply))


CASES = [
    Case("llama-cpp.image-formats", other_formats, versions=">0.3.23"),
    Case("llama-cpp.image-formats", chat_without_a_projector, versions="<=0.3.23"),
    Case(
        "llama-cpp.graceful-decode",
        decode_fails_after_an_image,
        injected=True,
        versions=_WITH_THE_PROJECTOR,
    ),
    Case("llama-cpp.graceful-decode", text_after_an_image, versions=_WITH_THE_PROJECTOR),
    Case("llama-cpp.chat-history", media_that_the_model_never_gets),
]
