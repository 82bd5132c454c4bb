"""Cases of chats on models whose state cannot be rolled back."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab, LiveServer, Reply
from fixserve_compat.llama_server.serving import (
    GREEDY_WORDS,
    computed_so_far,
    is_whole,
    said,
    serve,
)
from fixserve_compat.workloads.chats import (
    ALLOWANCE,
    Messages,
    allowance_for,
    computed_tokens,
    history,
    scenes,
)
from fixserve_compat.workloads.killing import restarts
from fixserve_compat.workloads.requests import require, words

FIX = "llama-server.checkpoint-rescue"
# The server keeps no two checkpoints within 64 tokens, so the messages are longer than that.
SCENES = scenes(system=200, size=70)


def _as_anthropic(message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] != "tool":
        return message
    result = {"type": "tool_result", "tool_use_id": "call", "content": message["content"]}
    return {"role": "user", "content": [result]}


def _ask(server: LiveServer, messages: Messages, route: str, **settings: object) -> Reply:
    body = {"messages": messages, "max_tokens": 4, "temperature": 0, **settings}
    if route == "/v1/messages":
        system, *turns = messages
        body["system"] = system["content"]
        body["messages"] = [_as_anthropic(message) for message in turns]
    return server.post(route, body)


def _play(server: LiveServer, route: str) -> Iterator[tuple[Reply, int]]:
    """Send each scene, and yield its reply and the number of tokens that it computed."""
    for _, messages in SCENES:
        before = computed_so_far(server)
        reply = _ask(server, messages, route)
        yield reply, computed_so_far(server) - before


def _chat(lab: Lab, kind: str, slots: int, route: str = "/v1/chat/completions") -> Evidence:
    flags = ("--metrics", "-np", slots, "-kvu")
    with serve(lab, *flags, context=8192) as dense:
        floors = [computed for _, computed in _play(dense, route)]
    with serve(lab, *flags, kind=kind, context=8192) as server:
        played = list(_play(server, route))
        for (name, messages), (reply, computed), floor in zip(SCENES, played, floors, strict=True):
            seen = f"computed {computed} where a dense model computes {floor}"
            holds = computed <= floor + allowance_for(name)
            yield Check(f"{name}: little is computed", holds, seen)
            if name.startswith(("edit", "new", "back to the second")):
                cold = _ask(server, messages, "/v1/chat/completions", cache_prompt=False)
                holds = is_whole(reply) and said(reply) == said(cold)
                yield Check(f"{name}: the cold run's text", holds, f"{said(reply)!r} and {cold}")


def hybrid_chat(lab: Lab) -> Evidence:
    """Chats are resumed, edited, begun and switched, on Qwen3.5's architecture in one slot."""
    return _chat(lab, "deltanet", 1)


def hybrid_chat_in_four_slots(lab: Lab) -> Evidence:
    """Chats are resumed and edited through Anthropic's API, on LFM2 in four slots."""
    return _chat(lab, "hybrid", 4, "/v1/messages")


def sliding_window_chat(lab: Lab) -> Evidence:
    """Chats are resumed and edited on Gemma's architecture, in four slots."""
    return _chat(lab, "sliding", 4)


def same_prompt_again(lab: Lab) -> Evidence:
    """A hybrid model gets one prompt three times for one token, then four cold twins at once."""
    with serve(lab, kind="hybrid") as server, ThreadPoolExecutor(4) as pool:
        for size in (5, 200):
            replies = [server.complete(words(size), max_tokens=1, **GREEDY_WORDS) for _ in range(3)]
            computed = [computed_tokens(reply) for reply in replies[1:]]
            holds = all(reply.ok for reply in replies) and max(computed) <= ALLOWANCE
            yield Check(f"{size} tokens: little is computed", holds, f"{replies[-1]} {computed}")
        chat = history(3, size=70)
        twins = list(pool.map(lambda _: server.chat(chat, max_tokens=3, **GREEDY_WORDS), range(4)))
        agree = all(twin.ok and twin.text == twins[0].text for twin in twins)
        yield Check("the twins agree", agree, str(twins[-1]))
        yield Check.equal("restarts", restarts(server), 0)


def same_prompt_in_other_ways(lab: Lab) -> Evidence:
    """A prompt that had a reply of one token comes again, after or with something unusual."""
    brief: dict[str, Any] = {"max_tokens": 1, **GREEDY_WORDS}
    ways: dict[str, list[dict[str, Any]]] = {
        "for two choices": [{}, {"n": 2}, {}, {}, {}],
        "after a run without the cache": [{"cache_prompt": False}, {}, {}],
        "after a refusal": [{}, {"top_logprobs": 1}, {}, {}],
    }
    with serve(lab, kind="hybrid") as server, ThreadPoolExecutor(8) as pool:
        for index, (size, (way, changes)) in enumerate(product((3, 100), ways.items())):
            chat = history(1, system=size + index)
            replies = [server.chat(chat, **brief, **change) for change in changes]
            holds = replies[-1].ok and replies[-1].text == replies[0].text and not restarts(server)
            yield Check(
                f"{size} words {way}", holds, f"{replies[-1]}, with {restarts(server)} restarts"
            )
        twins = list(pool.map(lambda _: server.complete(words(300), **brief), range(8)))
        holds = all(twin.ok for twin in twins) and not restarts(server)
        yield Check("eight at once", holds, f"{twins[-1]}, with {restarts(server)} restarts")


def prompt_that_ends_at_a_checkpoint(lab: Lab) -> Evidence:
    """A hybrid model's prompt, or its first turn, ends where an earlier one left a checkpoint."""
    brief: dict[str, Any] = {"max_tokens": 3, **GREEDY_WORDS}
    with serve(lab, "-ub", 128, kind="hybrid") as server:
        chat = history(1, system=100, size=40)
        whole = server.post("/apply-template", {"messages": chat}).events[0]["prompt"]
        require(server.complete(whole.partition("<|im_start|>user")[0] + words(3, 4), **brief))
        for count in range(1, 40):  # more than the gateway plans with
            require(server.complete(str(count), **brief))
        reply = server.chat(chat, **brief)
        holds = reply.ok and not restarts(server)
        yield Check("a chat, after a prompt that ended just past its first turn", holds, str(reply))
        for seed, fewer in enumerate((4, 128 + 4), start=9):
            require(server.complete(words(230, seed), **brief))
            prompt = words(230 - fewer, seed)
            reply = server.complete(prompt, **brief)
            holds = reply.ok and not restarts(server)
            if holds:
                cold = server.complete(prompt, cache_prompt=False, **brief)
                holds = reply.text == cold.text
            yield Check(f"{fewer} words fewer", holds, f"{reply}, with {restarts(server)} restarts")
            if not holds:
                return


def prompt_that_goes_on_from_a_reply(lab: Lab) -> Evidence:
    """A hybrid model's prompt is an earlier one and its reply, but for the last token."""
    ways: dict[str, dict[str, Any]] = {"whole": {}, "streamed": {"stream": True}, "n": {"n": 2}}
    with serve(lab, kind="hybrid") as server:
        for seed, (size, (way, settings)) in enumerate(product((5, 100), ways.items())):
            start = words(size, seed)
            first = require(server.complete(start, max_tokens=6, **GREEDY_WORDS, **settings))
            text = "".join(choice["text"] for choice in first.choices if choice["index"] == 0)
            kept, space, last = text.rpartition(" ")
            reply = server.complete(start + kept, max_tokens=1, **GREEDY_WORDS)
            holds = reply.ok and reply.text == space + last and not restarts(server)
            yield Check(f"{size} words, {way}", holds, f"{reply}, with {restarts(server)} restarts")
            if not holds:
                return


CASES = [
    Case(FIX, prompt_that_goes_on_from_a_reply),
    Case(FIX, prompt_that_ends_at_a_checkpoint),
    Case(FIX, same_prompt_in_other_ways),
    Case(FIX, same_prompt_again),
    Case(FIX, hybrid_chat),
    Case(FIX, hybrid_chat_in_four_slots),
    Case(FIX, sliding_window_chat),
]
