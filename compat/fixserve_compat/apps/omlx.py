"""The cases for oMLX, on its own server."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from threading import Event
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab, LiveServer, Reply
from fixserve_compat.mlx_lm.inside import metal
from fixserve_compat.mlx_lm.models import tiny_model
from fixserve_compat.workloads.requests import require, same_answer, words

# oMLX caches whole blocks of 256 tokens.
_LONG = words(600)
_PATIENCE_SECONDS = 30
_PENALTY = {"presence_penalty": 100.0}
_SPARSE = {"specprefill": True, "specprefill_threshold": 64, "stream": True}
_NO_FAILURE = metal.Plan("", times=0)
# oMLX takes no logit_bias, so a model is made to like a word in another way.
_LIKED = "zebra"
_LIKED_ID = 29106
# With a recent MLX, the sparse prefill of 0.3.8 fails on a plain RoPE.
_SCALED = {"rope_type": "llama3", "factor": 2.0, "low_freq_factor": 1, "high_freq_factor": 4}


def prefer_a_word() -> None:
    """Give the dense model's logits a bias, as a request does elsewhere. This causes no fault."""
    import mlx.core as mx

    model: Any = import_module("mlx_lm.models.llama").Model
    forward = model.__call__

    def biased(*args: Any, **kwargs: Any) -> Any:
        logits = forward(*args, **kwargs)
        return logits + 20 * (mx.arange(logits.shape[-1]) == _LIKED_ID)

    model.__call__ = biased


@contextmanager
def serve(
    lab: Lab,
    *,
    variables: Mapping[str, str] = {},
    prepare: Callable[[], None] = prefer_a_word,
    settings: Mapping[str, object] = {},
    **model_settings: object,
) -> Iterator[LiveServer]:
    """Start the app with a home of its own, and the model under the name `tiny`."""
    home = lab.directory / f"omlx-{len(list(lab.directory.glob('omlx-*')))}"
    model = shutil.copytree(tiny_model(lab, "dense"), home / "models/tiny")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rope_scaling": _SCALED}))
    models = {"version": 1, "models": {"tiny": model_settings}}
    (home / "model_settings.json").write_text(json.dumps(models))
    if settings:
        (home / "settings.json").write_text(json.dumps(settings))
    with lab.serve(
        *("--model-dir", home / "models", "--base-path", home, "--host", "127.0.0.1"),
        launch=("-m", "omlx.cli", "serve"),
        prepare=(prepare,),
        variables={"HOME": str(home), **variables},
        seconds=180,
    ) as server:
        yield server


def _ask(server: LiveServer, text: str, **body: Any) -> Reply:
    messages = [{"role": "user", "content": text}]
    return require(server.chat(messages, model="tiny", max_tokens=1, temperature=0, **body))


def _avoids_the_word(claim: str, server: LiveServer, text: str, **body: Any) -> Iterator[Check]:
    reply = _ask(server, text, **_PENALTY, **body)
    yield Check(claim, _LIKED not in reply.text, str(reply))
    if _LIKED not in _ask(server, text, **body).text:
        raise RuntimeError("the word is not chosen even without a penalty")


def penalties_cold_and_cached(lab: Lab) -> Evidence:
    """A word stands at the end of the prompt, and there is a presence penalty."""
    with serve(lab) as server:
        for state in ("cold", "cached"):
            claim = f"{state}, the penalty bars a word of the prompt"
            yield from _avoids_the_word(claim, server, f"{_LONG} {_LIKED}")
        if not _ask(server, f"{_LONG} {_LIKED}").cached_tokens:
            raise RuntimeError("the prompt was not cached")
    yield Check("nothing is said of lost tokens", "came without its tokens" not in lab.log())


def _sparse_settings(lab: Lab) -> dict[str, Any]:
    return {"specprefill_enabled": True, "specprefill_draft_model": tiny_model(lab, "draft")}


def penalties_after_a_sparse_prefill(lab: Lab) -> Evidence:
    """SpecPrefill reads a fifth of the prompt."""
    with serve(lab, **_sparse_settings(lab)) as server:
        yield from _avoids_the_word("the word is barred", server, f"{_LONG} {_LIKED}", **_SPARSE)
    if "SpecPrefill: sparse prefill" not in lab.log():
        raise RuntimeError("the prompt was not read sparsely")


def window_of_the_setting(lab: Lab) -> Evidence:
    """The window has 700 tokens, and two words stand 600 and 800 tokens back."""
    with serve(lab, variables={"FIXSERVE_PENALTY_WINDOW": "700"}) as server:
        for state in ("cold", "cached"):
            claim = f"{state}, a word inside the window is barred"
            yield from _avoids_the_word(claim, server, f"A {_LIKED} {_LONG}")
        reply = _ask(server, f"A {_LIKED} {words(800)}", **_PENALTY)
        yield Check("one before it is not", _LIKED in reply.text, str(reply))


def _reply_in_time(server: LiveServer, text: str, **body: Any) -> Reply | None:
    """Return the reply, or None. After a failed prefill the unpatched app never answers."""
    messages = [{"role": "user", "content": text}]
    body = {"model": "tiny", "max_tokens": 8, "temperature": 0} | body
    ask = partial(server.chat, messages, **body)
    try:
        return futures.ThreadPoolExecutor().submit(ask).result(_PATIENCE_SECONDS)
    except futures.TimeoutError:
        return None


def _undisturbed(lab: Lab, server: LiveServer, text: str, **body: Any) -> Reply:
    """Return the reply to a request that meets no failure."""
    _NO_FAILURE.write(lab.directory)
    reply = _reply_in_time(server, text, **body)
    if reply is None:
        raise RuntimeError("a plain request got no answer")
    return require(reply)


def _is_right(claim: str, reply: Reply | None, right: Reply) -> Check:
    return Check(claim, False, "no answer") if reply is None else same_answer(claim, reply, right)


def _is_refused(claim: str, reply: Reply | None) -> Check:
    return Check(claim, reply is not None and not reply.ok, str(reply))


def _computed(lab: Lab) -> int:
    """Return how many tokens the model has read since the latest plan."""
    return sum(step.tokens for step in metal.steps_in(lab.directory) if not step.has_failed)


def _failures(lab: Lab) -> int:
    return sum(step.has_failed for step in metal.steps_in(lab.directory))


def _in_a_long_prompt(lab: Lab, plan: metal.Plan, text: str, **options: Any) -> Evidence:
    """Hold the reply under a plan against that of another server, which meets no failure."""
    body = options.pop("body", {})
    with serve(lab, prepare=metal.inject, **options) as server:
        right = _undisturbed(lab, server, text, **body)
        usual = _computed(lab)
    with serve(lab, prepare=metal.inject, **options) as server:
        plan.write(lab.directory)
        reply = _reply_in_time(server, text, **body)
        yield _is_right("the reply is right", reply, right)
        if not _failures(lab):
            raise RuntimeError("no step has failed")
        yield Check.equal("nothing is read twice", _computed(lab), usual)
        if reply is not None:
            metal.Plan(metal.WATCHDOG).write(lab.directory)
            reply = _reply_in_time(server, words(99, 1))
            yield _is_refused("if no step is small enough, the client is told", reply)


def metal_fails_in_a_long_prompt(lab: Lab) -> Evidence:
    """Simulated: past token 300, steps of over 128 tokens meet the watchdog."""
    return _in_a_long_prompt(lab, metal.Plan(metal.WATCHDOG, largest=128, beyond=300), _LONG)


def metal_fails_in_an_interleaved_prefill(lab: Lab) -> Evidence:
    """Simulated: the second step of a prompt that is read between replies finds no memory."""
    plan = metal.Plan(metal.NO_MEMORY, largest=128, beyond=2048)
    settings = {"scheduler": {"chunked_prefill": True}}
    return _in_a_long_prompt(lab, plan, words(2400), settings=settings)


def _inject_with_fixed_scores() -> None:
    """Inject Metal's failures, and fixed scores. The draft samples, so its own would vary."""
    metal.inject()
    specprefill: Any = import_module("omlx.patches.specprefill")

    def score_by_position(model: object, tokens: list[int], **_: object) -> object:
        import mlx.core as mx

        return mx.arange(len(tokens)) % 97, None

    specprefill.score_tokens = score_by_position


def metal_fails_in_a_sparse_prefill(lab: Lab) -> Evidence:
    """Simulated: steps of over 64 tokens meet the watchdog, while half of the prompt is read."""
    plan = metal.Plan(metal.WATCHDOG, largest=64)
    body = _SPARSE | {"specprefill_keep_pct": 0.5}
    with serve(lab, prepare=_inject_with_fixed_scores, **_sparse_settings(lab)) as server:
        right = _undisturbed(lab, server, _LONG, **body)
        usual = _computed(lab)
        if usual > right.usage.get("prompt_tokens", 600) * 3 // 4:
            raise RuntimeError("the prompt was not read sparsely")
        plan.write(lab.directory)
        reply = _reply_in_time(server, _LONG, **body)
        yield _is_right("the reply is right", reply, right)
        yield Check.equal("no more is read than without the failure", _computed(lab), usual)
        if reply is not None:
            metal.Plan(metal.NO_MEMORY, beyond=usual - 4, times=1).write(lab.directory)
            reply = _reply_in_time(server, _LONG, **body)
            yield _is_right("a failure in its reply changes nothing", reply, right)
            yield Check.equal("that failure took place", _failures(lab), 1)


def metal_fails_in_a_reply(lab: Lab) -> Evidence:
    """Simulated: steps of a reply fail, with a cached prompt, with a seed, and in a batch."""
    sampled = {"temperature": 1, "seed": 7, "stream": True, "repetition_penalty": 1.2}
    with serve(lab, prepare=metal.inject) as server:
        prompt_tokens = _undisturbed(lab, server, _LONG).usage["prompt_tokens"]
        right = _undisturbed(lab, server, _LONG, **sampled)
        metal.Plan(metal.WATCHDOG, beyond=prompt_tokens + 4, times=2).write(lab.directory)
        reply = _reply_in_time(server, _LONG, **sampled)
        yield _is_right("nothing is repeated, lost or changed", reply, right)
        is_kept = _failures(lab) == 2 and _computed(lab) < prompt_tokens
        yield Check("each attempt starts from the cache", is_kept, str(_computed(lab)))

        yield from _beside_a_neighbour(lab, server, prompt_tokens)


def _beside_a_neighbour(lab: Lab, server: LiveServer, prompt_tokens: int) -> Evidence:
    """The long prompt's reply always runs out of memory, while a short one's is streaming."""
    neighbour = {"max_tokens": 150, "stream": True}
    right = _undisturbed(lab, server, words(5), **neighbour)
    metal.Plan(metal.NO_MEMORY, beyond=prompt_tokens + 2).write(lab.directory)
    has_begun = Event()

    def note_event() -> None:
        if _computed(lab):
            has_begun.set()

    body = {"model": "tiny", "messages": [{"role": "user", "content": words(5)}], "temperature": 0}
    with futures.ThreadPoolExecutor() as pool:
        running = pool.submit(server.post, "/v1/chat/completions", body | neighbour, note_event)
        has_begun.wait(_PATIENCE_SECONDS)
        reply = _reply_in_time(server, _LONG)
        yield _is_refused("a request that fails even alone gets an error", reply)
        yield _is_right("its neighbour gets its text", running.result(), right)


CASES = [
    Case("omlx.graceful-decode", metal_fails_in_a_long_prompt, injected=True),
    Case("omlx.graceful-decode", metal_fails_in_a_sparse_prefill, injected=True),
    Case(
        "omlx.graceful-decode",
        metal_fails_in_an_interleaved_prefill,
        versions=">=0.3.9",
        injected=True,
    ),
    Case("omlx.graceful-decode", metal_fails_in_a_reply, injected=True),
    Case("omlx.token-buffer-seed", penalties_cold_and_cached),
    Case("omlx.token-buffer-seed", penalties_after_a_sparse_prefill),
    Case("omlx.penalty-window", window_of_the_setting),
]
