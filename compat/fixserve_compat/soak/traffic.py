"""The requests of a soak. The same seed gives each client the same ones."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from fixserve_compat.soak import schema
from fixserve_compat.workloads.chats import edited, history
from fixserve_compat.workloads.images import with_image
from fixserve_compat.workloads.requests import ONLY_WORDS

_TOPICS = ("Fruit", "Trees", "Jam")
# The turn of the user that shows one.
_WITH_A_PICTURE = {"Trees": 1, "Jam": 2}
_LONGEST_CHAT = 4
_MIXED = ("temperature", "top_p", "top_k", "presence_penalty", "repetition_penalty")
# All servers know this penalty by this name.
_PENALTY = {"presence_penalty": 2}


@dataclass(frozen=True)
class Order:
    """A greedy reply must equal a cold run's, and a sampled one must come.

    A client that leaves reads one event. One that is wrong, or that not every server can serve,
    may get any answer but must get one.
    """

    kind: Literal["greedy", "sampled", "leaves", "wrong"]
    body: dict[str, Any]


def orders(seed: int, client: int, *, images: bool = False) -> Iterator[Order]:
    chance = random.Random(f"{seed} {client}")
    topic, turns = chance.choice(_TOPICS), 0
    while True:
        if chance.random() < 0.25:
            body, must_work = schema.request(chance)
            yield Order("sampled" if must_work else "wrong", body)
            continue
        step = chance.choices(["next", "again", "edit", "new"], [5, 1, 2, 1])[0]
        if step == "new" or (step == "next" and turns == _LONGEST_CHAT):
            topic, turns = chance.choice(_TOPICS), 0
        turns += step == "next" or not turns
        messages = history(turns, topic=topic, system=30, size=4)
        if images and topic in _WITH_A_PICTURE and turns >= (place := _WITH_A_PICTURE[topic]):
            messages[2 * place - 1] = with_image(messages[2 * place - 1], place, 64)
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
            body |= _PENALTY if chance.random() < 0.3 else {}
            # A seed sends mlx-lm down its other path.
            yield Order("greedy", body | ({"seed": 1} if chance.random() < 0.25 else {}))
        elif kind == "sampled":
            yield Order(
                "sampled", body | {name: chance.choice(schema.COMMON[name]) for name in _MIXED}
            )
        else:
            yield Order("leaves", body | {"stream": True, "max_tokens": 30})
