"""Cases in which penalties lose their history."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab, LiveServer
from fixserve_compat.mlx_lm.inside.driver import Host, cache_module, load, new_store, some_tokens
from fixserve_compat.mlx_lm.models import tiny_model
from fixserve_compat.mlx_lm.serving import serve
from fixserve_compat.workloads.requests import APPLE, require

_PROMPT = "apple apple apple apple banana cherry date fig"
_LIKES_APPLE = {"max_tokens": 3, "temperature": 0, "logprobs": True, "logit_bias": {str(APPLE): 8}}
_PRESENCE = {"presence_penalty": 20.0, "presence_context_size": 64}
_PENALTIES = (
    _PRESENCE,
    {"frequency_penalty": 20.0, "frequency_context_size": 64},
    {"repetition_penalty": 20.0, "repetition_context_size": 64},
)


def _cold_then_cached(server: LiveServer, **path: Any) -> Iterator[Check]:
    requests = [("cold", _PRESENCE)] + [("cached", penalty) for penalty in _PENALTIES]
    for label, penalty in requests:
        reply = server.complete(_PROMPT, **_LIKES_APPLE, **penalty, **path)
        claim = f"{label}, {next(iter(penalty))} bars a word of the prompt"
        yield Check(claim, reply.ok and APPLE not in reply.tokens, str(reply))
    if require(server.complete(_PROMPT, **_LIKES_APPLE, **path)).tokens[0] != APPLE:
        raise RuntimeError("the word is not chosen even without a penalty")


def penalties_on_the_batch_path(lab: Lab) -> Evidence:
    """A request is sent again, so that the cache holds all but one token of its prompt."""
    with serve(lab) as server:
        yield from _cold_then_cached(server)


def penalties_on_the_single_path(lab: Lab) -> Evidence:
    """A request with a seed is sent again."""
    with serve(lab) as server:
        yield from _cold_then_cached(server, seed=1)


def penalties_with_a_draft_model(lab: Lab) -> Evidence:
    """A request is sent again, under speculative decoding."""
    with serve(lab, "--draft-model", tiny_model(lab, "draft")) as server:
        yield from _cold_then_cached(server)
        reply = server.complete("fig", **_LIKES_APPLE, **_PRESENCE, num_draft_tokens=0)
        yield Check.equal("with no draft tokens the word comes once", reply.tokens.count(APPLE), 1)


def window_of_the_server(lab: Lab) -> Evidence:
    """A word 30 tokens back is outside the default window of 20."""
    prompt = "An apple" + " fig" * 30
    body = _LIKES_APPLE | {"repetition_penalty": 20.0}
    with serve(lab, variables={"FIXSERVE_PENALTY_WINDOW": "-1"}) as server:
        reply = require(server.complete(prompt, **body))
        yield Check("the server's window reaches it", APPLE not in reply.tokens, str(reply))
        reply = require(server.complete(prompt, **body, repetition_context_size=5))
        yield Check("a request's own window wins", reply.tokens[0] == APPLE, str(reply))


def presence_and_frequency(lab: Lab) -> Evidence:
    """The presence and frequency penalties have to act on the output's own tokens."""
    body = _LIKES_APPLE | {"max_tokens": 4, "logit_bias": {str(APPLE): 50}}
    with serve(lab) as server:
        for name, count in (("presence_penalty", 4), ("frequency_penalty", 2)):
            reply = require(server.complete(name, **body, **{name: 30.0}))
            yield Check.equal(f"{name} 30 against a bias of 50", reply.tokens.count(APPLE), count)
        reply = require(server.complete("Once", **body, presence_penalty=99.0))
        yield Check.equal("presence_penalty 99", reply.tokens.count(APPLE), 1)


def history_seen(folder: str, source: str, remainder: int) -> list[int]:
    """Return how many tokens a processor is first shown, and 1 if they are the whole history."""
    import mlx.core as mx

    model = load(folder)
    tokens = some_tokens(30)
    host = Host(model)
    seen = []
    if source == "generate_step":
        cache = cache_module().make_prompt_cache(model)
        generate_step = import_module("mlx_lm.generate").generate_step
        steps = generate_step(mx.array(tokens), model, prompt_cache=cache, max_tokens=2)
        tokens += [token for token, _ in steps]
    else:
        uid = host.insert(list(tokens), 2)
        host.finish()
        cache = host.caches[uid]
        tokens = tokens + host.output[uid]
    rest = some_tokens(remainder, seed=1)
    if source == "the store":
        store = new_store()
        store.insert_cache("model", tokens, cache)
        cache, rest = store.fetch_nearest_cache("model", tokens + rest)

    def processor(context: Any, logits: Any) -> Any:
        seen.append(context.tolist())
        return logits

    host.insert(list(rest), 1, caches=cache, logits_processors=[processor])
    host.finish()
    return [len(seen[0]), int(seen[0] == tokens + rest)]


def host_without_all_tokens(lab: Lab) -> Evidence:
    """A host passes `BatchGenerator.insert` a cache and only the rest of the prompt."""
    for source, kind, remainder in (
        ("the store", "dense", 1),
        ("an earlier batch", "hybrid", 5),
        ("generate_step", "sliding", 1),
    ):
        count, right = lab.call(history_seen, tiny_model(lab, kind), source, remainder)
        claim = f"with a cache from {source}, a processor sees all {32 + remainder} tokens"
        yield Check(claim, bool(right), f"it saw {count}")


CASES = [
    *(
        Case("mlx-lm.token-buffer-seed", run)
        for run in (
            penalties_on_the_batch_path,
            penalties_on_the_single_path,
            penalties_with_a_draft_model,
            window_of_the_server,
            host_without_all_tokens,
        )
    ),
    Case("mlx-lm.additive-penalties", presence_and_frequency),
]
