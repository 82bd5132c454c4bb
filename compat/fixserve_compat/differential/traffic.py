"""The questions of a differential run. The same seed gives the same ones."""

import random
from collections.abc import Iterator, Sequence

from fixserve_compat.differential.bodies import api_of, ordinary
from fixserve_compat.differential.traits import TRAITS
from fixserve_compat.differential.wire import MANNERS, Question

# The path, and whether its reply is the same from any process.
_READS = {
    **dict.fromkeys(("/v1/models", "/models", "/props", "/lora-adapters", "/no/such/route"), True),
    **dict.fromkeys(("/health", "/v1/health", "/", "/slots", "/metrics", "/openapi.json"), False),
}


def questions(server: str, routes: Sequence[str], model: str, seed: str) -> Iterator[Question]:
    chance = random.Random(seed)
    while True:
        manner = chance.choice(list(MANNERS)) if chance.random() < 0.25 else "plain"
        route, trait = chance.choice(routes), "" if manner == "plain" else manner
        if chance.random() < 0.06:
            method = chance.choice(["GET", "GET", "GET", "HEAD", "OPTIONS", "DELETE"])
            path = chance.choice([*_READS, route])
            yield Question(method, path, None, trait, manner, _READS.get(path, False))
            continue
        body = ordinary(route, chance) | {"model": model}
        fitting = {name: t for name, t in TRAITS.items() if api_of(route) in t.apis}
        if manner != "plain" or not fitting or chance.random() < 0.2:
            yield Question("POST", route, body, trait, manner)
            continue
        (name,) = chance.choices(list(fitting), [t.weight for t in fitting.values()])
        chosen = TRAITS[name]
        body = chosen.change(route, body, chance)
        twin = chosen.twin and chosen.twin(server, body)
        yield Question("POST", route, body, name, greedy=chosen.greedy, twin=twin)
