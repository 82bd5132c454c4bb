"""Requests and checks that several cases share."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fixserve_compat import Check, LiveServer, Reply

# Each is one token of SmolLM2's, with a space before it.
WORDS = {
    11977: "apple",
    21285: "banana",
    23636: "cherry",
    3688: "date",
    2335: "fig",
    17040: "grape",
    11499: "lemon",
    32059: "mango",
    13359: "olive",
    41638: "peach",
    17306: "pear",
    18526: "plum",
}
APPLE = 11977
# Keeps a random model to text that tokenizes back to the same ids.
ONLY_WORDS: dict[str, Any] = {"logit_bias": dict.fromkeys(map(str, WORDS), 30), "logprobs": True}


def words(count: int, seed: int = 0) -> str:
    """Return a text of `count` words, each of which is one token. `seed` varies them."""
    names = list(WORDS.values())
    return " ".join(
        names[(seed + index * index + index // 5) % len(names)] for index in range(count)
    )


def continued(prompt: str, reply: Reply) -> str:
    """Return the prompt followed by the output of a request that was made with ONLY_WORDS."""
    return " ".join([prompt, *(WORDS[token] for token in require(reply).tokens if token)])


def require(reply: Reply) -> Reply:
    """Return the reply of a request that only sets the scene. Raise if it has failed."""
    if not reply.ok:
        raise RuntimeError(f"a plain request failed: {reply}")
    return reply


def same_answer(claim: str, reply: Reply, reference: Reply) -> Check:
    """Check that two replies have the same text, and the same logprobs apart from rounding."""
    if not (reply.ok and reference.ok and reply.text == reference.text):
        return Check(claim, False, f"{reply}, where {reference} is right")
    pairs = zip(reply.logprobs, reference.logprobs, strict=False)
    if all(abs(ours["logprob"] - theirs["logprob"]) < 1e-3 for ours, theirs in pairs):
        return Check(claim, True, str(reply))
    return Check(claim, False, f"{reply}, with other log-probabilities")


def still_serves(server: LiveServer) -> Iterator[Check]:
    reply = server.complete("Is anybody there?", max_tokens=2)
    yield Check("the next request is served", reply.ok, str(reply))


def unseeded_replies_differ(ask: Callable[..., Reply]) -> Iterator[Check]:
    """Check that only replies with the same seed are equal.

    `ask` samples a long reply with the settings that it is given.
    """
    in_turn = [require(ask()).text for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        together = [require(reply).text for reply in pool.map(lambda _: ask(), range(2))]
    seeded = []
    after_a_seed = []
    for _ in range(2):
        seeded.append(ask(seed=7))
        after_a_seed.append(ask())
    yield Check.equal("four replies without a seed differ", len(set(in_turn + together)), 4)
    yield Check.equal("so do two after the same seed", _count_distinct(after_a_seed), 2)
    yield Check.equal("two with one seed are equal", _count_distinct(seeded), 1)


def _count_distinct(replies: list[Reply]) -> int:
    return len({require(reply).text for reply in replies})


def long_chat(
    server: LiveServer, *, system_words: int, turns: int, **settings: Any
) -> Iterator[Reply]:
    """Yield the replies of a chat like one that was reported to end LM Studio on its 8th turn."""
    stop = ["[", "**", "\nUser", "\nAssistant", "###", "<|end|>", "\n\n\n"]
    body = {"max_tokens": 650, "temperature": 0.78, "top_p": 0.9, "repeat_penalty": 1.15}
    messages = [{"role": "system", "content": words(system_words)}]
    for turn in range(turns):
        messages.append({"role": "user", "content": f"Tell me about {words(6, turn)}."})
        reply = server.chat(messages, **(body | {"stop": stop} | settings))
        yield reply
        if not reply.ok:
            return
        messages.append({"role": "assistant", "content": reply.text})


def refused(claim: str, reply: Reply, param: str | None) -> Check:
    """Check that a request got 400, with an error in OpenAI's form that names `param`."""
    holds = reply.status == 400 and reply.has_openai_error and reply.error["param"] == param
    return Check(claim, holds, str(reply))


def matches_alone(claim: str, outcome: Any) -> Check:
    """Judge a call that gave either an error's text, or its tokens and the right ones."""
    if isinstance(outcome, str):
        return Check(claim, False, outcome)
    observed, expected = outcome
    return Check.equal(claim, observed, expected)
