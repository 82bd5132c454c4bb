"""The requests of a soak. The same seed gives each client the same ones."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from fixserve_compat.chats import edited, history
from fixserve_compat.workloads import ONLY_WORDS

_TOPICS = ("Fruit", "Trees", "Jam")
_LONGEST_CHAT = 4
# The fields of the chat API, and those that local servers add, with values that are right.
_FIELDS: dict[str, list[Any]] = {
    "temperature": [0, 0.7, 2],
    "top_p": [0.1, 1],
    "top_k": [1, 40],
    "min_p": [0, 0.1],
    "seed": [0, 7],
    "stop": [" fig", [" pear", "m l"]],
    "presence_penalty": [-2, 0.5],
    "frequency_penalty": [0, 2],
    "repetition_penalty": [1, 1.3],
    "repeat_penalty": [1],
    "logit_bias": [{}, {"2335": -100}],
    "logprobs": [False],
    "n": [1],
    "stream": [True, False],
    "user": ["é\n"],
    "tools": [[]],
    "response_format": [{"type": "text"}],
    "messages": [[{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]],
    "max_tokens": [1, 3],
}
_WRONG: list[Any] = [
    *(None, True, -1, -7.5, 0, 1e30, 2**40, "", "x", "\ud83d", [], [1], [None], [[]], [{}], {}),
    *({"9999999": 5}, {"-1": 5}, {"type": "x"}, [{"role": "x"}], [{"role": "user", "content": 5}]),
]


@dataclass(frozen=True)
class Order:
    """A greedy reply must equal a cold run's, and a sampled one must come.

    A client that leaves reads one event. A wrong request may get any answer, but must get one.
    """

    kind: Literal["greedy", "sampled", "leaves", "wrong"]
    body: dict[str, Any]


def orders(seed: int, client: int) -> Iterator[Order]:
    chance = random.Random(f"{seed} {client}")
    topic, turns = chance.choice(_TOPICS), 0
    while True:
        if chance.random() < 0.25:
            yield _from_the_schema(chance)
            continue
        step = chance.choices(["next", "again", "edit", "new"], [5, 1, 2, 1])[0]
        if step == "new" or (step == "next" and turns == _LONGEST_CHAT):
            topic, turns = chance.choice(_TOPICS), 0
        turns += step == "next" or not turns
        messages = history(turns, topic=topic, system=30, size=4)
        if step == "edit":
            messages = edited(messages, "user", chance.randint(1, turns))
        body = {
            "messages": messages,
            "max_tokens": 3,
            "temperature": 0,
            "stream": chance.random() < 0.5,
        }
        body["logit_bias"] = ONLY_WORDS["logit_bias"]
        kind = chance.choices(["greedy", "sampled", "leaves"], [14, 5, 1])[0]
        if kind == "greedy":
            yield Order("greedy", body | chance.choice([{}, {}, {}, {"seed": 1}]))
        elif kind == "sampled":
            mixed = ("temperature", "top_p", "top_k", "presence_penalty", "repetition_penalty")
            yield Order("sampled", body | {name: chance.choice(_FIELDS[name]) for name in mixed})
        else:
            yield Order("leaves", body | {"stream": True, "max_tokens": 30})


def _from_the_schema(chance: random.Random) -> Order:
    """One field in ten is wrong."""
    names = ["messages", "max_tokens", *chance.sample(list(_FIELDS)[:-2], 6)]
    body = {name: chance.choice(_FIELDS[name]) for name in names}
    wrong = {name: chance.choice(_WRONG) for name in names if chance.random() < 0.1}
    if "max_tokens" in wrong:  # a wrong limit may mean none, and the run has to stay bounded
        wrong["logit_bias"] = {"2": 100}
    return Order("wrong" if wrong else "sampled", body | wrong)
