"""The server with a draft model: a random-weight assistant for the tiny Gemma 4."""

import json
from contextlib import AbstractContextManager
from importlib import import_module
from pathlib import Path

from fixserve_compat import Case, Check, Evidence, Lab, LiveServer
from fixserve_compat.mlx_lm.inside.faults import ARMED
from fixserve_compat.mlx_vlm import faults
from fixserve_compat.mlx_vlm.cases.serving import beside
from fixserve_compat.mlx_vlm.serving import ask, question, serve, tiny_gemma
from fixserve_compat.workloads import require, words

_WITH_DRAFTS = ">=0.5"


def write_draft(folder: str, target: str) -> None:
    import mlx.core as mx
    from mlx.utils import tree_flatten

    text = json.loads(Path(target, "config.json").read_text())["text_config"]
    text |= {"num_hidden_layers": 2, "layer_types": text["layer_types"][:2]}
    text |= {"hidden_size_per_layer_input": 0}
    config = {"model_type": "gemma4_assistant", "text_config": text}
    config["backbone_hidden_size"] = text["hidden_size"]
    assistant = import_module("mlx_vlm.speculative.drafters.gemma4_assistant")
    mx.random.seed(0)
    weights = tree_flatten(assistant.Model(assistant.ModelConfig.from_dict(config)).parameters())
    Path(folder).mkdir()
    Path(folder, "config.json").write_text(json.dumps(config))
    mx.save_safetensors(f"{folder}/model.safetensors", dict(weights))


def serve_with_a_draft(lab: Lab, *, gateway: bool = False) -> AbstractContextManager[LiveServer]:
    if not (folder := lab.directory / "draft").exists():
        lab.call(write_draft, str(folder), tiny_gemma(lab))
    flags = ("--draft-model", folder, "--draft-kind", "mtp")
    return serve(lab, *flags, prepare=(faults.inject, "none"), gateway=gateway)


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


def forced_call_beside_a_draft(lab: Lab) -> Evidence:
    """The server applies no grammar to drafted tokens, so it cannot make the model call a tool."""
    function = {"name": "look", "parameters": {"type": "object"}}
    tools = [{"type": "function", "function": function}]
    strict = [{"type": "function", "function": {**function, "strict": True}}]
    with serve_with_a_draft(lab) as server:
        for choice in ("required", {"type": "function", "function": {"name": "look"}}):
            reply = ask(server, question(lab, "Hi", tools=tools, tool_choice=choice))
            is_refused = reply.status == 400 and "--draft-model" in str(reply.error)
            yield Check(f"{choice} is refused, with the remedy", is_refused, str(reply))
        reply = ask(server, question(lab, "Hi", tools=strict))
        yield Check("so is a strict tool, with no gateway to check it", reply.status == 400)
        reply = ask(server, question(lab, "Hi", tools=tools))
        yield Check("any other request with tools is served", reply.ok, str(reply))


CASES = [
    Case("mlx-vlm.shared-batch", settings_beside_a_draft, versions=_WITH_DRAFTS),
    Case("mlx-vlm.constraints", forced_call_beside_a_draft, versions=_WITH_DRAFTS),
]
