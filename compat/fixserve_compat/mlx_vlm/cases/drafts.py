"""Cases with a draft model, which is a random-weight assistant for the tiny Gemma 4."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module
from pathlib import Path

from fixserve_compat import Case, Check, Evidence, Lab, LiveServer, Reply
from fixserve_compat.mlx_lm.inside.faults import ARMED
from fixserve_compat.mlx_vlm import faults
from fixserve_compat.mlx_vlm.cases.serving import beside
from fixserve_compat.mlx_vlm.serving import ask, question, serve, tiny_gemma
from fixserve_compat.workloads.requests import require, words

_WITH_DRAFTS = ">=0.5"


def write_draft(folder: str, target: str) -> None:
    import mlx.core as mx
    from mlx.utils import tree_flatten

    text = json.loads(Path(target, "config.json").read_text())["text_config"]
    text["num_hidden_layers"] = 2
    text["layer_types"] = text["layer_types"][:2]
    text["hidden_size_per_layer_input"] = 0
    config = {
        "model_type": "gemma4_assistant",
        "text_config": text,
        "backbone_hidden_size": text["hidden_size"],
    }
    assistant = import_module("mlx_vlm.speculative.drafters.gemma4_assistant")
    mx.random.seed(0)
    weights = tree_flatten(assistant.Model(assistant.ModelConfig.from_dict(config)).parameters())
    Path(folder).mkdir()
    Path(folder, "config.json").write_text(json.dumps(config))
    mx.save_safetensors(f"{folder}/model.safetensors", dict(weights))


def serve_with_a_draft(lab: Lab) -> AbstractContextManager[LiveServer]:
    folder = lab.directory / "draft"
    if not folder.exists():
        lab.call(write_draft, str(folder), tiny_gemma(lab))
    flags = ("--draft-model", folder, "--draft-kind", "mtp")
    return serve(lab, *flags, prepare=(faults.inject, "none"))


def settings_beside_a_draft(lab: Lab) -> Evidence:
    """Greedy and seeded requests arrive while one with another temperature is running."""
    first = question(lab, "Hi", temperature=2, seed=1, max_tokens=30, logit_bias=None)
    others = [
        question(lab, words(4), logit_bias=None),
        question(lab, words(3), temperature=1, seed=7, logit_bias=None),
        question(lab, words(5), logit_bias=None),
    ]
    with serve_with_a_draft(lab) as server:
        alone = [require(ask(server, body)).text for body in others]
        (lab.directory / ARMED).touch()
        together = [reply.text for reply in beside(server, first, others)[1:]]
    yield Check.equal("each gets its answer alone", together, alone)


def settings_where_there_are_no_drafts(lab: Lab) -> Evidence:
    """A release that takes no draft model gets requests with different settings at once."""
    bodies = [question(lab, "Hi"), question(lab, "Hi", logit_bias=None)]
    with serve(lab) as server, ThreadPoolExecutor(len(bodies)) as pool:
        alone = [require(ask(server, body)).text for body in bodies]
        together = [reply.text for reply in pool.map(partial(ask, server), bodies)]
    yield Check("the bias changes the answer", alone[0] != alone[1], str(alone))
    yield Check.equal("each gets its answer alone", together, alone)


def settings_that_drafts_ignore(lab: Lab) -> Evidence:
    """Requests with a bias, a penalty or logprobs come alone, and beside one that is drafted."""
    plain = question(lab, "Hi", logit_bias=None)
    bodies = [question(lab, "Hi"), plain | {"presence_penalty": 20}, plain | {"logprobs": True}]

    def summary(reply: Reply) -> object:
        return reply.text, [round(entry["logprob"], 2) for entry in reply.logprobs]

    with serve(lab) as server:
        right = [summary(require(ask(server, body))) for body in bodies]
    with serve_with_a_draft(lab) as server:
        alone = [summary(ask(server, body)) for body in bodies]
        yield Check.equal("each gets the answer of a server with no draft", alone, right)
        (lab.directory / ARMED).touch()
        _, *others = beside(server, plain | {"max_tokens": 20}, bodies)
        yield Check.equal("also beside a drafted request", list(map(summary, others)), right)
        timings = require(ask(server, plain)).events[0]["timings"]
        yield Check("a plain request is still drafted", bool(timings.get("draft_n")), str(timings))
        if lab.environment.version >= "0.8":
            reply = ask(server, bodies[0] | {"resumable": True, "stream": True})
            yield Check(
                "one that can be paused is refused", "--draft-model" in str(reply), str(reply)
            )


def forced_call_beside_a_draft(lab: Lab) -> Evidence:
    """The random model calls a tool only under a grammar, which drafted tokens would escape."""
    parameters = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "look", "parameters": parameters}}]
    body = question(lab, "Hi", tools=tools, tool_choice="required", max_tokens=60, logit_bias=None)
    with serve_with_a_draft(lab) as server:
        reply = ask(server, body | {"parallel_tool_calls": False})
    calls = [call for choice in reply.choices for call in choice["message"].get("tool_calls") or ()]
    yield Check("it calls the tool", [c["function"]["name"] for c in calls] == ["look"], str(reply))


CASES = [
    Case("mlx-vlm.draft-settings", settings_beside_a_draft, versions=_WITH_DRAFTS),
    Case("mlx-vlm.draft-settings", settings_that_drafts_ignore, versions=_WITH_DRAFTS),
    Case("mlx-vlm.draft-settings", settings_where_there_are_no_drafts, versions="<0.5"),
    Case("mlx-vlm.constraints", forced_call_beside_a_draft, versions=_WITH_DRAFTS),
]
