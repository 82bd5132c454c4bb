"""The cases for oMLX, on its own server."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab, LiveServer, Reply
from fixserve_compat.mlx_lm.inside import metal
from fixserve_compat.mlx_lm.models import tiny_model
from fixserve_compat.workloads.requests import require, same_answer, words

# oMLX caches whole blocks of 256 tokens.
_LONG = words(600)
_PATIENCE_SECONDS = 30
_PENALTY = {"presence_penalty": 100.0}
# oMLX takes no logit_bias, so a model is made to like a word in another way.
_LIKED = "zebra"
_LIKED_ID = 29106
# With a recent MLX, the sparse prefill of 0.3.8 fails on a plain RoPE.
_SCALED = {"rope_type": "llama3", "factor": 2.0, "low_freq_factor": 1, "high_freq_factor": 4}


def prefer_a_word() -> None:
    """Gives the dense model's logits a bias, as a request does elsewhere. This causes no fault."""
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
    **model_settings: object,
) -> Iterator[LiveServer]:
    """With a home of its own, and the model under the name `tiny`."""
    home = lab.directory / f"omlx-{len([*lab.directory.glob('omlx-*')])}"
    model = shutil.copytree(tiny_model(lab, "dense"), home / "models/tiny")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rope_scaling": _SCALED}))
    settings = {"version": 1, "models": {"tiny": model_settings}}
    (home / "model_settings.json").write_text(json.dumps(settings))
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
    """A word at the end of the prompt, with a presence penalty."""
    with serve(lab) as server:
        for state in ("cold", "cached"):
            claim = f"{state}, the penalty bars a word of the prompt"
            yield from _avoids_the_word(claim, server, f"{_LONG} {_LIKED}")
        if not _ask(server, f"{_LONG} {_LIKED}").cached_tokens:
            raise RuntimeError("the prompt was not cached")
    yield Check("nothing is said of lost tokens", "came without its tokens" not in lab.log())


def penalties_after_a_sparse_prefill(lab: Lab) -> Evidence:
    """SpecPrefill reads a fifth of the prompt."""
    settings: dict[str, Any] = {
        "specprefill_enabled": True,
        "specprefill_draft_model": tiny_model(lab, "draft"),
    }
    sparse = {"specprefill": True, "specprefill_threshold": 64, "stream": True}
    with serve(lab, variables={}, **settings) as server:
        yield from _avoids_the_word("the word is barred", server, f"{_LONG} {_LIKED}", **sparse)
    if "SpecPrefill: sparse prefill" not in lab.log():
        raise RuntimeError("the prompt was not read sparsely")


def window_of_the_setting(lab: Lab) -> Evidence:
    """With a window of 700 tokens, words 600 and 800 tokens back."""
    with serve(lab, variables={"FIXSERVE_PENALTY_WINDOW": "700"}) as server:
        for state in ("cold", "cached"):
            claim = f"{state}, a word inside the window is barred"
            yield from _avoids_the_word(claim, server, f"A {_LIKED} {_LONG}")
        reply = _ask(server, f"A {_LIKED} {words(800)}", **_PENALTY)
        yield Check("one before it is not", _LIKED in reply.text, str(reply))


def _reply_in_time(server: LiveServer, text: str) -> Reply | None:
    """After a failed prefill the bare app keeps the connection alive, and never answers."""
    messages = [{"role": "user", "content": text}]
    ask = partial(server.chat, messages, model="tiny", max_tokens=8, temperature=0)
    try:
        return futures.ThreadPoolExecutor().submit(ask).result(_PATIENCE_SECONDS)
    except futures.TimeoutError:
        return None


def metal_fails_in_a_long_prompt(lab: Lab) -> Evidence:
    """Simulated: past token 300, steps of over 128 tokens meet the watchdog."""
    metal.Plan("", times=0).write(lab.directory)
    with serve(lab, prepare=metal.inject) as server:
        if (right := _reply_in_time(server, _LONG)) is None:
            raise RuntimeError("a plain request got no answer")
    metal.Plan(metal.WATCHDOG, largest=128, beyond=300).write(lab.directory)
    with serve(lab, prepare=metal.inject) as server:
        if (reply := _reply_in_time(server, _LONG)) is None:
            yield Check("the request is answered", False)
            return
        yield same_answer("the reply is right", reply, require(right))
        metal.Plan(metal.WATCHDOG).write(lab.directory)
        reply = _reply_in_time(server, words(99, 1))
        is_told = reply is not None and not reply.ok
        yield Check("if no step is small enough, the client is told", is_told, str(reply))


CASES = [
    Case("omlx.graceful-decode", metal_fails_in_a_long_prompt, injected=True),
    Case("omlx.token-buffer-seed", penalties_cold_and_cached),
    Case("omlx.token-buffer-seed", penalties_after_a_sparse_prefill),
    Case("omlx.penalty-window", window_of_the_setting),
]
