"""Cases with requests that end the server, cut off another, or are misread."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab, LiveServer, Reply
from fixserve_compat.llama_cpp.serving import load, serve, tiny_gguf
from fixserve_compat.workloads.choices import gives_n_choices
from fixserve_compat.workloads.requests import APPLE, refused, still_serves

_PLAIN = {"prompt": "Hello", "max_tokens": 3, "temperature": 0}


def interrupted_stream(server: LiveServer) -> tuple[Reply, Reply]:
    """Return a long stream, and a second one that is sent after its first event."""
    body = _PLAIN | {"stream": True, "logit_bias": {str(APPLE): 99}}
    started = threading.Event()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(server.post, "/v1/completions", body | {"max_tokens": 250}, started.set)
        started.wait(server.timeout)
        second = server.post("/v1/completions", body)
    return first.result(), second


def second_stream(lab: Lab) -> Evidence:
    """A second stream arrives during the first."""
    with serve(lab) as server:
        first, second = interrupted_stream(server)
    yield Check.equal("the first gets all its words", first.text.count("apple"), 250)
    yield Check("both finish", first.ok and second.ok, str(second))


def ordinary_spellings(lab: Lab) -> Evidence:
    """Requests have values that common clients send."""
    spellings: list[dict[str, Any]] = [
        {"top_k": -1},
        {"temperature": None},
        {"presence_penalty": None},
        {"max_tokens": -1, "logit_bias": {"2": 100}},
    ]
    with serve(lab) as server:
        for body in spellings:
            reply = server.post("/v1/completions", _PLAIN | body)
            yield Check(f"{body} is served", reply.ok, str(reply))
        liking = _PLAIN | {"logit_bias": {str(APPLE): 12}, "max_tokens": 4}
        for body, count in (
            ({"repetition_penalty": 9}, 1),
            ({"repeat_penalty": 9, "repeat_last_n": 1}, 2),
            ({"min_tokens": 1, "max_completion_tokens": 3}, 3),
        ):
            reply = server.post("/v1/completions", liking | body)
            yield Check.equal(f"{body} takes effect", reply.text.count("apple"), count)


def bad_input(lab: Lab) -> Evidence:
    """Bad input gets 500, or the answer to another question."""
    bodies: list[tuple[dict[str, Any], str]] = [
        ({"prompt": ""}, "prompt"),
        ({"prompt": "", "stream": True}, "prompt"),
        ({"prompt": ["a", "b"]}, "prompt"),
        ({"stop": [1]}, "stop"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"logprobs": 2}, "logprobs"),
    ]
    with serve(lab) as server:
        for body, param in bodies:
            reply = server.post("/v1/completions", _PLAIN | body)
            yield refused(f"{body} gets 400 naming {param}", reply, param)
        missing = {"type": "function", "function": {"name": "look"}}
        reply = server.chat([{"role": "user", "content": "Hi"}], tools=[], tool_choice=missing)
        yield refused("the choice of a missing tool gets 400", reply, "tool_choice")


def detokenize_an_unknown_id(lab: Lab) -> Evidence:
    """An id past the vocabulary raises in C++."""
    with serve(lab) as server:
        reply = server.post("/extras/detokenize", {"tokens": [9999999]})
        yield refused("it gets 400", reply, "tokens")
        yield from still_serves(server)


def complete_with(path: str, prompt: list[int], options: dict[str, Any]) -> str:
    return f"served: {load(path)(prompt, max_tokens=2, **options)['choices'][0]['text']}"


def ids_that_are_misread(lab: Lab) -> Evidence:
    """A program passes an id that ctypes would cut short, and a bias for no token."""
    for prompt, options in (([2**32 + 5], {}), ([5], {"logit_bias": {9999999: 5}})):
        outcome = lab.attempt(complete_with, tiny_gguf("dense"), prompt, options)
        yield Check(f"{prompt} {options} is refused", "from 0 to 49151" in outcome, outcome)


def text_in_parts(lab: Lab) -> Evidence:
    """A message's text comes as a list of parts."""
    parts = [{"type": "text", "text": text} for text in ("Hel", "lo")]
    with serve(lab) as server:
        ask = partial(server.chat, max_tokens=3, temperature=0)
        plain = ask([{"role": "user", "content": "Hello"}])
        listed = ask([{"role": "user", "content": parts}])
    yield Check(
        "it gets the plain text's answer", listed.ok and listed.text == plain.text, str(listed)
    )


def several_choices(lab: Lab) -> Evidence:
    """Chats ask for `n` choices, streamed and not."""
    with serve(lab, gateway=True) as server:
        chat = [{"role": "user", "content": "Hi"}]
        yield from gives_n_choices(partial(server.chat, chat))


CASES = [
    Case("llama-cpp.choices", several_choices),
    Case("llama-cpp.request-checks", text_in_parts),
    Case("llama-cpp.queue-requests", second_stream),
    Case("llama-cpp.request-checks", ordinary_spellings),
    Case("llama-cpp.request-checks", bad_input),
    Case("llama-cpp.token-int32", detokenize_an_unknown_id),
    Case("llama-cpp.token-int32", ids_that_are_misread),
]
