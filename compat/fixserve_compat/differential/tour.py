"""One question for each route that the seeded traffic leaves out.

Every server gets all of them, with and without /v1 in front. A route that it lacks has to be
missing on both sides.
"""

import random
from collections.abc import Iterator
from typing import Any

from fixserve_compat.differential.bodies import ordinary
from fixserve_compat.differential.stages import CHAT
from fixserve_compat.differential.wire import Question

_COUNT = "/v1/responses/input_tokens"
# Each takes the body of the route beside it.
_LIKE = {
    "/chat/completions/input_tokens": CHAT,
    "/completions": "/v1/completions",
    "/messages": "/v1/messages",
    "/messages/count_tokens": "/v1/messages/count_tokens",
    "/responses": "/v1/responses",
    **dict.fromkeys(("/responses/input_tokens", "/responses/compact"), _COUNT),
    "/embeddings": "/v1/embeddings",
    **dict.fromkeys(("/rerank", "/reranking"), "/v1/rerank"),
}
_READS = (
    *("/index.html", "/sw.js", "/docs", "/docs/oauth2-redirect", "/redoc", "/tools", "/cors-proxy"),
    *("/responses/0", "/responses/0/input_items", "/meshes", "/meshes/0", "/meshes/0/content"),
    *("/images/defaults", "/metrics", "/cache/stats", "/moe-offload/stats", "/settings", "/stream"),
    *("/cluster", "/cluster/nodes", "/cluster/operations/0", "/internal/distributed/identity"),
)
_ENDLESS = ("/cluster/events", "/models/sse")
_SOUND = ("transcriptions", "translations", "diarizations", "speaker_embeddings")
# No route takes a list, so those that would reach another machine do nothing.
_NOTHING: list[Any] = []
_CHANGES: dict[str, Any] = {
    **{f"POST /audio/{name}": {} for name in _SOUND},
    **{f"POST /{name}": {"input": "fig", "voice": "any"} for name in ("audio/speech", "tts")},
    **{f"POST /images/{name}": {"prompt": "fig"} for name in ("generations", "edits")},
    **{f"POST /{name}": {} for name in ("meshes", "decisions", "systemone", "streams/lookup")},
    **{f"POST /{name}": {} for name in ("chat/completions/control", "responses/0/cancel")},
    **{f"DELETE /{name}": None for name in ("responses/0", "meshes/0", "stream", "models")},
    **{
        f"POST /cluster/{name}": _NOTHING
        for name in ("nodes", "start", "stop", "models/prepare", "operations/0/cancel")
    },
    **dict.fromkeys(("PUT /cluster/members", "PATCH /cluster/nodes/0"), _NOTHING),
    **dict.fromkeys(("DELETE /cluster/nodes/0", "POST /internal/distributed/session"), _NOTHING),
    **dict.fromkeys(("POST /cors-proxy", "POST /tools", "POST /models"), _NOTHING),
    **dict.fromkeys(("POST /models/load", "POST /models/unload"), _NOTHING),
    **dict.fromkeys(("POST /props", "POST /lora-adapters", "PATCH /settings"), _NOTHING),
    **dict.fromkeys(("POST /slots/0?action=erase", "POST /cache/reset", "POST /unload")),
}


def tour(model: str) -> Iterator[Question]:
    """A chat comes last, to show that what the others changed has not ended the service."""
    chance, named = random.Random(0), {"model": model}
    for prefix in ("/v1", ""):
        for path, like in _LIKE.items():
            yield Question("POST", prefix + path, ordinary(like, chance) | named)
        for path in _READS:
            yield Question("GET", prefix + path, greedy=False)
        for path in _ENDLESS:
            yield Question("GET", prefix + path, endless=True)
        for route, body in _CHANGES.items():
            method, path = route.split()
            yield Question(method, prefix + path, body | named if isinstance(body, dict) else body)
    yield Question("POST", CHAT, ordinary(CHAT, chance) | named)
