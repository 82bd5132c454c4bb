"""Cases of prompts with images, through a real projector."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab, LiveServer, Reply
from fixserve_compat.llama_server.serving import (
    GREEDY_WORDS,
    computed_so_far,
    image_flags,
    serve,
)
from fixserve_compat.workloads.chats import Messages, allowance_for, edited, history
from fixserve_compat.workloads.image_formats import sees_each_format
from fixserve_compat.workloads.images import with_image
from fixserve_compat.workloads.killing import restarts
from fixserve_compat.workloads.requests import require, words

# Such a picture is 100 tokens, though its file is too small to suggest that many.
SIDE = 320


def ask_about_a_picture(server: LiveServer, shade: int, **settings: object) -> Reply:
    message = with_image({"role": "user", "content": f"Picture {shade}?"}, shade + 1, SIDE)
    return server.chat([message], ignore_eos=True, **GREEDY_WORDS, **settings)


def images_in_a_full_cache(lab: Lab) -> Evidence:
    """Four requests, each with an image of 100 tokens and a reply of 60, share a pool of 512."""
    start = partial(serve, lab, "-np", 4, "-kvu", *image_flags(), kind="deltanet", context=512)
    with start() as server, ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(partial(ask_about_a_picture, server, max_tokens=60), range(4)))
        yield Check.equal("restarts", restarts(server), 0)
    yield Check("all complete", all(reply.ok for reply in replies), "; ".join(map(str, replies)))
    with start() as fresh:
        alone = [ask_about_a_picture(fresh, shade, max_tokens=60).text for shade in range(4)]
    yield Check("each gets its reply alone", [reply.text for reply in replies] == alone)


def with_pictures(messages: Messages, size: int = 128) -> Messages:
    """Return the chat with an image in the second and the fourth turn of the user."""
    user_turns = [index for index, message in enumerate(messages) if message["role"] == "user"]
    chat = list(messages)
    for index in user_turns[1:4:2]:
        chat[index] = with_image(chat[index], index, size)
    return chat


def hybrid_chat_with_images(lab: Lab) -> Evidence:
    """A resumed chat with two images is edited after, between and before them."""
    chat = with_pictures(history(6, system=200, size=70))
    scenes = {"resume": chat} | {f"edit turn {n}": edited(chat, "user", n) for n in (5, 3, 2)}
    flags = ("--metrics", "-np", 1, *image_flags())

    def play(server: LiveServer, messages: Messages, **settings: object) -> tuple[Reply, int]:
        before = computed_so_far(server)
        reply = server.chat(messages, max_tokens=4, **GREEDY_WORDS, **settings)
        return reply, computed_so_far(server) - before

    with serve(lab, *flags, kind="deltanet") as server:
        played = [play(server, messages) for messages in scenes.values()]
        for name, (reply, computed) in zip(scenes, played, strict=True):
            size = reply.usage.get("prompt_tokens", 0)
            most = allowance_for(name)
            if name == "resume":
                most += size
            yield Check(f"{name}: little is computed", computed <= most, f"{computed} of {size}")
            cold, _ = play(server, scenes[name], cache_prompt=False)
            yield Check(f"{name}: the cold run's text", reply.ok and reply.text == cold.text)


def nul_in_a_prompt(lab: Lab) -> Evidence:
    """A message holds a NUL, as when a tool has read a binary file, and 50 words after it."""
    texts = [f"Size{mark} {words(50)}" for mark in ("", "\0", "\\\0", "\\u0000")]
    brief: dict[str, Any] = {"max_tokens": 1, **GREEDY_WORDS}
    with serve(lab, *image_flags()) as server:
        chats = [server.chat([{"role": "user", "content": text}], **brief) for text in texts]
        completions = [server.complete(text, **brief) for text in texts]
    for name, replies in (("chat", chats), ("completion", completions)):
        plain, *sizes = (require(reply).usage["prompt_tokens"] for reply in replies)
        yield Check(f"{name}: all is read", min(sizes) > plain, f"{sizes}, beside {plain}")


def other_formats(lab: Lab) -> Evidence:
    """The images are in WebP and TIFF."""
    with serve(lab, *image_flags(), kind="deltanet") as server:
        yield from sees_each_format(server, max_tokens=10, **GREEDY_WORDS)


CASES = [
    Case("llama-server.image-formats", other_formats),
    Case("llama-server.nul-characters", nul_in_a_prompt),
    Case("llama-server.graceful-decode", images_in_a_full_cache),
    Case("llama-server.checkpoint-rescue", hybrid_chat_with_images),
]
