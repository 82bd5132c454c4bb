"""Requests that several cases share."""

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
    names = list(WORDS.values())
    return " ".join(
        names[(seed + index * index + index // 5) % len(names)] for index in range(count)
    )


def continued(prompt: str, reply: Reply) -> str:
    """The prompt plus the output of a request made with ONLY_WORDS."""
    return " ".join([prompt, *(WORDS[token] for token in require(reply).tokens if token)])


def require(reply: Reply) -> Reply:
    """For a request that only sets the scene: if it fails, the case cannot run."""
    if not reply.ok:
        raise RuntimeError(f"a plain request failed: {reply}")
    return reply


def same_answer(claim: str, reply: Reply, reference: Reply) -> Check:
    pairs = zip(reply.logprobs, reference.logprobs, strict=False)
    close = all(abs(ours["logprob"] - theirs["logprob"]) < 1e-3 for ours, theirs in pairs)
    if reply.ok and reference.ok and reply.text == reference.text:
        return Check(claim, close, f"{reply}{'' if close else ', with other log-probabilities'}")
    return Check(claim, False, f"{reply}, where {reference} is right")


def still_serves(server: LiveServer) -> Iterator[Check]:
    reply = server.complete("Is anybody there?", max_tokens=2)
    yield Check("the next request is served", reply.ok, str(reply))


def unseeded_replies_differ(ask: Callable[..., Reply]) -> Iterator[Check]:
    """`ask` samples a long reply with the settings that it is given."""
    in_turn = [require(ask()).text for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        together = [require(reply).text for reply in pool.map(lambda _: ask(), range(2))]
    seeded, after = zip(*((ask(seed=7), ask()) for _ in range(2)), strict=True)
    yield Check.equal("four replies without a seed differ", len({*in_turn, *together}), 4)
    yield Check.equal("so do two after the same seed", len({require(r).text for r in after}), 2)
    yield Check.equal("two with one seed are equal", len({require(r).text for r in seeded}), 1)


def long_chat(
    server: LiveServer, *, system_words: int, turns: int, **settings: Any
) -> Iterator[Reply]:
    """The shape of a chat that was reported from LM Studio to end the server on its 8th turn."""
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
    holds = reply.status == 400 and reply.has_openai_error and reply.error["param"] == param
    return Check(claim, holds, str(reply))


def matches_alone(claim: str, outcome: Any) -> Check:
    """Judge a call that gave either an error's text, or its tokens and the right ones."""
    return (
        Check(claim, False, outcome) if isinstance(outcome, str) else Check.equal(claim, *outcome)
    )
