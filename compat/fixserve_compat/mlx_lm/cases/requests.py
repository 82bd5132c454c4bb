"""Cases with requests that end the server, are refused though ordinary, or are misread."""

from collections.abc import Iterator
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.mlx_lm.models import tiny_model
from fixserve_compat.mlx_lm.serving import serve
from fixserve_compat.workloads.requests import APPLE, refused, require, still_serves, words

_PLAIN = {"prompt": "Hello", "max_tokens": 3}
_USER = [{"role": "user", "content": "Hello"}]


def _survives(lab: Lab, body: dict[str, Any], param: str | None) -> Iterator[Check]:
    """Check that a request is refused for `param`, or else served, and that the next is served."""
    with serve(lab) as server:
        reply = server.post("/v1/completions", _PLAIN | body)
        if param:
            yield refused(f"{body} gets 400 naming {param}", reply, param)
        else:
            yield Check(f"{body} is served", reply.ok, str(reply))
        yield from still_serves(server)


def empty_prompt(lab: Lab) -> Evidence:
    """An empty prompt leaves no token to run."""
    return _survives(lab, {"prompt": ""}, "prompt")


def top_k_above_the_vocabulary(lab: Lab) -> Evidence:
    """A top_k above the vocabulary size makes the sampler raise."""
    return _survives(lab, {"top_k": 100000, "temperature": 0.7}, None)


def stop_list_of_numbers(lab: Lab) -> Evidence:
    """The items of `stop` are never checked."""
    return _survives(lab, {"stop": [1]}, "stop")


def stop_number(lab: Lab) -> Evidence:
    """The type of `stop` is never checked."""
    return _survives(lab, {"stop": 5}, "stop")


def xtc_threshold_out_of_range(lab: Lab) -> Evidence:
    """The server accepts a threshold that the sampler refuses."""
    body = {"xtc_probability": 0.5, "xtc_threshold": 0.9, "temperature": 0.7}
    return _survives(lab, body, "xtc_threshold")


def logit_bias_outside_the_vocabulary(lab: Lab) -> Evidence:
    """A bias for a token that does not exist writes to stray memory."""
    return _survives(lab, {"logit_bias": {"9999999": 5}}, "logit_bias")


def xtc_sampling(lab: Lab) -> Evidence:
    """A request has valid settings for XTC."""
    return _survives(lab, {"xtc_probability": 0.5, "xtc_threshold": 0.1, "temperature": 0.7}, None)


def ordinary_spellings(lab: Lab) -> Evidence:
    """Requests have values that common clients send."""
    spellings: list[dict[str, Any]] = [
        {"top_k": -1},
        {"max_tokens": None},
        {"temperature": None},
        {"top_logprobs": 20, "logprobs": True},
        {"logprobs": 2},
        {"xtc_probability": 0, "top_k": 40.0},
        {"prompt": ["Hello"]},
        {"stream": True, "stream_options": {}},
        {"seed": -1},
        {"max_tokens": -1, "logit_bias": {"2": 100}},
    ]
    with serve(lab, "--max-tokens", 3) as server:
        for body in spellings:
            reply = server.post("/v1/completions", _PLAIN | body)
            complete = reply.ok and (not body.get("stream") or reply.events[-1] == "[DONE]")
            yield Check(f"{body} is served", complete, str(reply))


def repeat_penalty(lab: Lab) -> Evidence:
    """Requests have llama.cpp's names for the repetition penalty and its window."""
    body: dict[str, Any] = {"max_tokens": 1, "logprobs": True, "logit_bias": {str(APPLE): 12}}
    far = "Eat an apple" + " fig" * 30
    with serve(lab) as server:
        for prompt, penalty, penalised in (
            ("One apple", {"repeat_penalty": 9}, True),
            (f"A. {far}", {"repeat_penalty": 9}, False),
            (f"B. {far}", {"repeat_penalty": 9, "repeat_last_n": 64}, True),
            (f"C. {far}", {"repeat_penalty": 9, "repeat_last_n": -1}, True),
            ("Two apple", {"repeat_penalty": 9, "repeat_last_n": 0}, False),
        ):
            reply = server.complete(prompt, **body, **penalty)
            holds = reply.ok and (reply.tokens != [APPLE]) == penalised
            yield Check(
                f"{penalty} {'bars' if penalised else 'spares'} the word", holds, str(reply)
            )


def bad_input(lab: Lab) -> Evidence:
    """Bad input gets 404, a closed connection, or the answer to another question."""
    chats: list[tuple[dict[str, Any], str]] = [
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 7}, "top_p"),
        ({"max_tokens": True}, "max_tokens"),
        ({"messages": "Hello"}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "audio"}]}]}, "messages"),
        ({"chat_template_kwargs": {"tokenize": False}}, "chat_template_kwargs"),
    ]
    with serve(lab) as server:
        for body, param in chats:
            reply = server.post("/v1/chat/completions", {"messages": _USER, "max_tokens": 2} | body)
            yield refused(f"{body} gets 400 naming {param}", reply, param)
        for data in (b"{", b"[]", b"\xff", b"[" * 100_000):
            yield refused(
                f"the body {data[:4]!r} gets 400", server.post("/v1/completions", data), None
            )


def unknown_model(lab: Lab) -> Evidence:
    """The model's files vanish once it is loaded, so a server that unloads it cannot go on."""
    link = lab.directory / "model"
    broken = lab.directory / "broken"
    link.symlink_to(tiny_model(lab, "dense"))
    broken.mkdir()
    (broken / "config.json").write_text('{"model_type": "llama"}')
    with lab.serve("--model", link) as server:
        require(server.complete(words(30), max_tokens=1))
        link.unlink()
        for name in (
            {"model": "no-such-model"},
            {"model": str(broken)},
            {"draft_model": "nor-this"},
        ):
            reply = server.complete("Hello", max_tokens=1, **name)
            yield Check(
                f"{name} gets 404", reply.status == 404 and reply.has_openai_error, str(reply)
            )
        reply = server.complete(words(30), max_tokens=1)
        yield Check("the loaded model still answers", reply.ok, str(reply))
        yield Check.equal("its cache is still there", reply.cached_tokens, 29)
        reply = server.complete("Hello", max_tokens=1, model=tiny_model(lab, "hybrid"))
        yield Check("another model can still be loaded", reply.ok, str(reply))


def cached_tokens(lab: Lab) -> Evidence:
    """One prompt is sent twice, the second time for a stream."""
    with serve(lab) as server:
        first = require(server.complete(words(30), max_tokens=1))
        options = {"stream": True, "stream_options": {"include_usage": True}}
        again = require(server.complete(words(30), max_tokens=1, **options))
        counts = [first.cached_tokens, again.cached_tokens]
        yield Check.equal("cached_tokens is reported", counts, [0, 29])


CASES = [
    *(
        Case("mlx-lm.request-checks", run)
        for run in (
            empty_prompt,
            top_k_above_the_vocabulary,
            stop_list_of_numbers,
            stop_number,
            xtc_threshold_out_of_range,
            logit_bias_outside_the_vocabulary,
            ordinary_spellings,
            repeat_penalty,
            bad_input,
        )
    ),
    Case("mlx-lm.xtc-tokens", xtc_sampling),
    Case("mlx-lm.model-swap", unknown_model),
    Case("mlx-lm.cached-tokens", cached_tokens),
]
