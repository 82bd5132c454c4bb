"""Cases in which a prompt is cached under one LoRA adapter, and asked for under another."""

import json
from contextlib import AbstractContextManager
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab, LiveServer, Reply
from fixserve_compat.llama_cpp.architectures import small_gguf
from fixserve_compat.llama_server.serving import USUAL_FLAGS, said
from fixserve_compat.workloads.requests import words

_ID = "llama-server.adapter-cache"
_PROMPT = words(30)
_OTHER = f"Other {words(30, 1)}"


def _serve(lab: Lab) -> AbstractContextManager[LiveServer]:
    adapters = ",".join(small_gguf(f"adapter-{number}") for number in range(2))
    return lab.serve("-m", small_gguf("dense"), "--lora", adapters, "-np", 1, *USUAL_FLAGS)


def _only(adapter: int) -> list[dict[str, Any]]:
    """Return the scales that turn on one of the two adapters."""
    return [{"id": number, "scale": 1.0 if number == adapter else 0.0} for number in range(2)]


def _ask(server: LiveServer, text: str, route: str = "/v1/chat/completions", **more: Any) -> Reply:
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 12, "temperature": 0}
    return server.post(route, body | more)


def _cold(lab: Lab, **fields: Any) -> str:
    with _serve(lab) as server:
        return said(_ask(server, _PROMPT, **fields))


def stored_prompt_of_another_adapter(lab: Lab) -> Evidence:
    """One slot gets a prompt with adapter 0, another prompt, and then the first with adapter 1."""
    cold = _cold(lab, lora=_only(1))
    with _serve(lab) as server:
        _ask(server, _PROMPT, lora=_only(0))
        _ask(server, _OTHER, lora=_only(1))
        first = _ask(server, _PROMPT, lora=_only(1))
        again = _ask(server, _PROMPT, lora=_only(1))
    yield Check.equal("it gets the cold text", [said(first), said(again)], [cold, cold])
    reused = again.cached_tokens or 0
    yield Check("its own adapter's cache is used", reused > len(_PROMPT), f"{reused} tokens")


def slot_of_another_adapter(lab: Lab) -> Evidence:
    """A request that names no adapter follows one that did, and then the default changes."""
    both = _cold(lab)
    second = _cold(lab, lora=_only(1))
    with _serve(lab) as server:
        for route in ("/v1/chat/completions", "/v1/messages"):
            _ask(server, _PROMPT, lora=_only(0))
            yield Check.equal(
                f"{route} gets the cold text", said(_ask(server, _PROMPT, route)), both
            )
        server.post("/lora-adapters", json.dumps(_only(1)).encode())
        yield Check.equal("so does the new default", said(_ask(server, _PROMPT)), second)


CASES = [Case(_ID, stored_prompt_of_another_adapter), Case(_ID, slot_of_another_adapter)]
