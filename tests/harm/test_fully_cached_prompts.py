"""Build 9222 aborts when a hybrid model's slot holds exactly the next prompt, on any route."""

import pytest

from fixserve_compat.llama_server.serving import GREEDY_WORDS, is_whole, serve
from fixserve_compat.workloads.killing import restarts
from fixserve_compat.workloads.requests import words

FILL_IN_TOKENS = ",".join(
    f"tokenizer.ggml.fim_{part}_token_id=int:{token}"
    for token, part in enumerate(("pre", "suf", "mid"), start=100)
)
FLAGS = ("-np", 2, "--override-kv", FILL_IN_TOKENS)


def requests(size):
    """Each way is a list of requests. A reply of one token leaves just the prompt in its slot."""
    text, other = words(size, size), words(size, size + 1)
    responses = ("/v1/responses", {"input": text, "max_output_tokens": 1})
    chat = {"messages": [{"role": "user", "content": other}], "max_tokens": 1}
    infill = ("/infill", {"input_prefix": text, "input_suffix": other, "n_predict": 1})
    several = ("/completion", {"prompt": [text, other], "n_predict": 1})
    return {
        "responses": [responses] * 3,
        "chat after responses": [
            ("/v1/responses", {"input": other, "max_output_tokens": 1}),
            ("/v1/chat/completions", chat),
        ],
        "infill": [infill] * 3,
        "several prompts": [several] * 2 + [("/completion", {"prompt": text, "n_predict": 1})],
    }


def send(server, route, body):
    return server.post(route, body | GREEDY_WORDS)


@pytest.mark.parametrize("way", requests(100))
def test_the_bare_server_aborts(labs, way):
    with serve(labs("llama-server", "9222", bare=True), *FLAGS, kind="hybrid") as server:
        first, *later = [send(server, *request) for request in requests(100)[way]]
        assert is_whole(first)
        assert not all(map(is_whole, later))
        assert "ggml_abort" in server.process.log() or "failed to remove" in server.process.log()


def test_no_route_aborts_the_patched_server(labs):
    with serve(labs("llama-server", "9222"), *FLAGS, kind="hybrid") as server:
        for size in (5, 100):
            for way, sequence in requests(size).items():
                assert all(is_whole(send(server, *request)) for request in sequence), way
                assert restarts(server) == 0, way


def test_a_part_that_was_sent_ahead_may_come_back_as_a_prompt(labs):
    """An unknown checkpoint close before a part's end has the server take its next right there."""
    short = {"n_predict": 3}
    with serve(labs("llama-server", "9222"), kind="hybrid") as server:

        def tokens_of(text):
            body = {"content": text, "parse_special": True}
            return server.post("/tokenize", body).events[0]["tokens"]

        for shift in (-2, -1, 0):  # one of these is where the system prompt's part ends
            system = {"role": "system", "content": f"{shift} {words(150, -shift)}"}
            chat = {"messages": [system, {"role": "user", "content": words(30, 1)}]}
            text = server.post("/apply-template", chat).events[0]["prompt"]
            end = len(tokens_of(text.partition("<|im_start|>user")[0])) + shift
            part = tokens_of(text)[:end]
            sequence = [
                ("/completion", {"prompt": [[*part[:-63], 999], [5, 6, 7]], **short}),
                ("/v1/chat/completions", chat | short),
                ("/completion", {"prompt": part, **short}),
            ]
            assert all(is_whole(send(server, *request)) for request in sequence)
        assert restarts(server) == 0


def test_a_prompt_may_be_repeated_more_often_than_it_has_tokens(labs):
    """Each repeat is preceded by a shorter part than the last, until none is left."""
    body = {"prompt": list(range(1000, 1075)), "n_predict": 1}
    with serve(labs("llama-server", "9222"), kind="hybrid") as server:
        replies = [send(server, "/completion", body) for _ in range(80)]
        assert all(map(is_whole, replies))
        assert len({reply.text for reply in replies}) == 1
        assert restarts(server) == 0
