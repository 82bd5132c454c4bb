"""Makes the questions of a differential run. The same seed gives the same ones."""

import random
from collections.abc import Iterator, Mapping

from fixserve_compat.differential.bodies import Body, ordinary
from fixserve_compat.differential.routes import api_of
from fixserve_compat.differential.traits import TRAITS
from fixserve_compat.differential.wire import MANNERS, Question

# Any process gives the same reply to these.
_STABLE_READS = ("/v1/models", "/models", "/props", "/lora-adapters", "/no/such/route")
_OTHER_READS = ("/health", "/v1/health", "/", "/slots", "/metrics", "/openapi.json")
_METHODS_WITHOUT_BODY = ("GET", "GET", "GET", "HEAD", "OPTIONS", "DELETE")


def questions(server: str, routes: Mapping[str, int], model: str, seed: str) -> Iterator[Question]:
    """Yield questions without end. Each has at most one thing that is out of the ordinary."""
    chance = random.Random(seed)
    while True:
        manner = chance.choice(list(MANNERS)) if chance.random() < 0.25 else "plain"
        trait = "" if manner == "plain" else manner
        (route,) = chance.choices(list(routes), list(routes.values()))
        if chance.random() < 0.06:
            method = chance.choice(_METHODS_WITHOUT_BODY)
            path = chance.choice([*_STABLE_READS, *_OTHER_READS, route])
            yield Question(method, path, None, trait, manner, greedy=path in _STABLE_READS)
            continue
        body = ordinary(route, chance) | {"model": model}
        if manner != "plain" or api_of(route) == "other" or chance.random() < 0.2:
            yield Question("POST", route, body, trait, manner)
        else:
            yield _with_a_trait(server, route, body, chance)


def _with_a_trait(server: str, route: str, usual: Body, chance: random.Random) -> Question:
    names = [name for name, trait in TRAITS.items() if api_of(route) in trait.apis]
    (name,) = chance.choices(names, [TRAITS[name].weight for name in names])
    trait = TRAITS[name]
    body = trait.change(route, usual, chance)
    changed = tuple(key for key in body if key not in usual or usual[key] != body[key])
    equivalents = tuple(reword(server, body) for reword in trait.rewordings)
    return Question(
        "POST",
        route,
        body,
        name,
        greedy=trait.greedy,
        changed_fields=changed,
        equivalents=equivalents,
    )
