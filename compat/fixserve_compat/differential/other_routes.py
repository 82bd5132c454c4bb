"""Makes one question for each route that the seeded traffic leaves out.

Every server gets all of them, with and without /v1 in front. A route that it lacks has to be
missing on both sides.
"""

import random
from collections.abc import Iterator
from typing import Any

from fixserve_compat.differential.bodies import ordinary
from fixserve_compat.differential.routes import (
    CHAT,
    COMPLETIONS,
    COUNT_TOKENS,
    INPUT_TOKENS,
    MESSAGES,
    RESPONSES,
)
from fixserve_compat.differential.wire import Question

# Each takes the body of the route beside it.
_BODY_LIKE = {
    "/chat/completions/input_tokens": CHAT,
    "/completions": COMPLETIONS,
    "/messages": MESSAGES,
    "/messages/count_tokens": COUNT_TOKENS,
    "/responses": RESPONSES,
    "/responses/input_tokens": INPUT_TOKENS,
    "/responses/compact": INPUT_TOKENS,
    "/embeddings": "/v1/embeddings",
    "/rerank": "/v1/rerank",
    "/reranking": "/v1/rerank",
}
_READS = (
    "/index.html",
    "/sw.js",
    "/docs",
    "/docs/oauth2-redirect",
    "/redoc",
    "/tools",
    "/cors-proxy",
    "/responses/0",
    "/responses/0/input_items",
    "/meshes",
    "/meshes/0",
    "/meshes/0/content",
    "/images/defaults",
    "/metrics",
    "/cache/stats",
    "/moe-offload/stats",
    "/settings",
    "/stream",
    "/cluster",
    "/cluster/nodes",
    "/cluster/operations/0",
    "/internal/distributed/identity",
)
_ENDLESS_READS = ("/cluster/events", "/models/sse")
# No route takes a list, so those that would reach another machine do nothing.
_REFUSED: list[Any] = []
# Each request that may change something, with its body.
_CHANGES: dict[str, Any] = {
    "POST /audio/transcriptions": {},
    "POST /audio/translations": {},
    "POST /audio/diarizations": {},
    "POST /audio/speaker_embeddings": {},
    "POST /audio/speech": {"input": "fig", "voice": "any"},
    "POST /tts": {"input": "fig", "voice": "any"},
    "POST /images/generations": {"prompt": "fig"},
    "POST /images/edits": {"prompt": "fig"},
    "POST /meshes": {},
    "POST /decisions": {},
    "POST /systemone": {},
    "POST /streams/lookup": {},
    "POST /chat/completions/control": {},
    "POST /responses/0/cancel": {},
    "DELETE /responses/0": None,
    "DELETE /meshes/0": None,
    "DELETE /stream": None,
    "DELETE /models": None,
    "POST /cluster/nodes": _REFUSED,
    "POST /cluster/start": _REFUSED,
    "POST /cluster/stop": _REFUSED,
    "POST /cluster/models/prepare": _REFUSED,
    "POST /cluster/operations/0/cancel": _REFUSED,
    "PUT /cluster/members": _REFUSED,
    "PATCH /cluster/nodes/0": _REFUSED,
    "DELETE /cluster/nodes/0": _REFUSED,
    "POST /internal/distributed/session": _REFUSED,
    "POST /cors-proxy": _REFUSED,
    "POST /tools": _REFUSED,
    "POST /models": _REFUSED,
    "POST /models/load": _REFUSED,
    "POST /models/unload": _REFUSED,
    "POST /props": _REFUSED,
    "POST /lora-adapters": _REFUSED,
    "PATCH /settings": _REFUSED,
    "POST /slots/0?action=erase": None,
    "POST /cache/reset": None,
    "POST /unload": None,
}


def other_questions(model: str) -> Iterator[Question]:
    """Yield the questions. A chat comes last, to show that the others have not ended service."""
    chance = random.Random(0)
    named = {"model": model}
    for prefix in ("/v1", ""):
        for path, like in _BODY_LIKE.items():
            yield Question("POST", prefix + path, ordinary(like, chance) | named)
        for path in _READS:
            yield Question("GET", prefix + path, greedy=False)
        for path in _ENDLESS_READS:
            yield Question("GET", prefix + path, endless=True)
        for route, body in _CHANGES.items():
            method, path = route.split()
            yield Question(method, prefix + path, body | named if isinstance(body, dict) else body)
    yield Question("POST", CHAT, ordinary(CHAT, chance) | named)
