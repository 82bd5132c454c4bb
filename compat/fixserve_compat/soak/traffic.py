"""Makes the requests of a soak. The same seed gives each client the same ones."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from fixserve_compat.soak import schema
from fixserve_compat.workloads.chats import Messages, edited, history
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
class SoakRequest:
    """A request, with what is expected of its reply.

    A greedy reply must equal a cold run's, and a sampled one must come. A client that leaves reads
    one event. A request that is wrong, or that not every server can serve, may get any answer but
    must get one.
    """

    kind: Literal["greedy", "sampled", "leaves", "wrong"]
    body: dict[str, Any]


def requests_of(seed: int, client: int, *, images: bool = False) -> Iterator[SoakRequest]:
    """Yield one client's requests without end. Three in four belong to a chat that it holds."""
    chance = random.Random(f"{seed} {client}")
    topic = chance.choice(_TOPICS)
    turns = 0
    while True:
        if chance.random() < 0.25:
            body, must_work = schema.request(chance)
            yield SoakRequest("sampled" if must_work else "wrong", body)
            continue
        (step,) = chance.choices(["next", "again", "edit", "new"], [5, 1, 2, 1])
        if step == "new" or (step == "next" and turns == _LONGEST_CHAT):
            topic = chance.choice(_TOPICS)
            turns = 0
        if step == "next" or turns == 0:
            turns += 1
        messages = history(turns, topic=topic, system=30, size=4)
        image_turn = _WITH_A_PICTURE.get(topic)
        if images and image_turn and turns >= image_turn:
            position = 2 * image_turn - 1
            messages[position] = with_image(messages[position], image_turn, 64)
        if step == "edit":
            messages = edited(messages, "user", chance.randint(1, turns))
        yield _chat_request(messages, chance)


def _chat_request(messages: Messages, chance: random.Random) -> SoakRequest:
    body = {
        "messages": messages,
        "max_tokens": 3,
        "temperature": 0,
        "stream": chance.random() < 0.5,
        "logit_bias": ONLY_WORDS["logit_bias"],
    }
    (kind,) = chance.choices(["greedy", "sampled", "leaves"], [14, 5, 1])
    if kind == "leaves":
        return SoakRequest("leaves", body | {"stream": True, "max_tokens": 30})
    if kind == "sampled":
        settings = {name: chance.choice(schema.COMMON[name]) for name in _MIXED}
        return SoakRequest("sampled", body | settings)
    if chance.random() < 0.3:
        body |= _PENALTY
    if chance.random() < 0.25:
        body["seed"] = 1  # which sends mlx-lm down its other path
    return SoakRequest("greedy", body)
