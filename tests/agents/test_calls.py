"""Slips and choices in all three APIs, behind the gateway, held to the official types."""

import json

import pytest
from call_texts import WRITERS
from official_types import validate
from support import EVERY_SERVER, install_plugin
from tiers import tiered

from fixserve_compat import LiveServer
from fixserve_compat.agents import slips, tool_choices
from fixserve_compat.agents.helper import CHAT, MESSAGES, RESPONSES, Asker
from fixserve_compat.agents.recorder import recording
from fixserve_compat.agents.scripted import QWEN, qwen_call, scripted_model, serve
from fixserve_compat.agents.scripted_writer import FOR_EVER

pytestmark = pytest.mark.full
ROUTES = [CHAT, MESSAGES, RESPONSES]
FAMILIES = {
    "json": slips.JSON,
    "glm": "GLM-4.7-Flash",
    "gemma": "google-gemma-4-31B-it",
    "mistral": slips.MINISTRAL,
    "bare": "meta-llama-Llama-3.1-8B-Instruct",
    "channels": slips.CHANNELS,
}
PLUGIN = """
from fixserve import CallFormat, hookimpl

@hookimpl
def fixserve_call_formats():
    return [CallFormat("((", "))", lambda text: [{"name": "peek", "arguments": {"depth": text}}])]
"""


def failures(checks):
    return [f"{check.claim}: {check.observed}" for check in checks if not check.holds]


@pytest.mark.parametrize("server", tiered(EVERY_SERVER, slow=["mlx-vlm"]))
def test_each_slip_is_read_rightly_in_each_api(testbed, running, folder, server):
    name, _, version = server.partition("@")
    release = testbed(version, name).environment
    with recording(running(server, slips.slipping_model(QWEN)), folder) as proxy:
        ask = Asker(LiveServer(proxy.port))
        assert not failures(c for r in ROUTES[1:] for c in slips.judge_slips(ask, release, QWEN, r))
    assert validate(proxy.requests) > 100


@pytest.mark.parametrize("server", tiered(EVERY_SERVER, slow=["mlx-vlm"]))
def test_each_choice_holds_in_a_stream_of_each_api(running, folder, server):
    with recording(running(server, tool_choices.disobedient_model()), folder) as proxy:
        ask = Asker(LiveServer(proxy.port))
        assert not failures(
            c for r in ROUTES for c in tool_choices.judge_choices(ask, r, stream=True)
        )
    assert validate(proxy.requests) > 100


@pytest.mark.parametrize("route", ROUTES)
def test_llama_server_runs_a_call_after_text_and_none_that_is_cut(running, route):
    call = qwen_call("paint", colour="red")
    texts = {
        "": f"I will paint it \n\n{call}",
        "CUE_CODE": f"So:\n```\n{call}",
        "CUE_REAL": f"Sure. {call}",
    }
    texts["CUE_CUT"] = f"<tool_call>\n<function=paint>\n<parameter=colour>\nx{FOR_EVER}"
    model = scripted_model({cue: f"Hm.</think>{text}" for cue, text in texts.items()})
    ask, tools = (
        Asker(running("llama-server@9222", model)),
        slips.tools_for(route, tool_choices.SCHEMAS, strict=True),
    )
    said = [ask(route, f"Hi {cue}", tools=tools, **slips.limited(route, 30)) for cue in texts]
    assert [(len(each.calls), "paint(" in each.text) for each in said] == [
        (1, False),
        (1, False),  # The model never closes the block.
        (1, False),
        (0, True),
    ]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "server",
    ["llama-cpp", *(pytest.param(s, marks=pytest.mark.slow) for s in ("mlx-lm", "mlx-vlm"))],
)
def test_a_family_keeps_its_own_way_of_calling_under_a_grammar(testbed, server, family):
    def written(colour):
        text = WRITERS[family]("paint", {"colour": colour}).removeprefix("<|start|>assistant")
        return "Hm.</think>" * (family == "glm") + text.removesuffix("<|call|>")

    scripts = {"": written("blue"), tool_choices.OTHER: written("mauve")}
    model, tools = (
        scripted_model(scripts, FAMILIES[family]),
        slips.tools_for(CHAT, tool_choices.SCHEMAS),
    )
    strict = slips.tools_for(CHAT, tool_choices.SCHEMAS, strict=True)
    with testbed(server=server).patched() as lab, serve(lab, model, gateway=False) as live:
        ask = Asker(live)
        free, required, checked, wrong = (
            ask(CHAT, cue, max_tokens=60, parallel_tool_calls=False, **options)
            for cue, options in (
                ("Hi", {"tools": tools}),
                ("Hi", {"tools": tools, "tool_choice": "required"}),
                ("Hi", {"tools": strict}),
                (tool_choices.OTHER, {"tools": strict}),
            )
        )
    assert free.calls == required.calls == checked.calls == [("paint", {"colour": "blue"})]
    assert json.dumps(wrong.calls) in [
        json.dumps([("paint", {"colour": c})]) for c in ("red", "blue")
    ]


@pytest.mark.parametrize("server", ["mlx-lm", "llama-server"])
def test_a_plugin_adds_a_format(testbed, tmp_path, server):
    model, variables = (
        scripted_model({"": "So.</think>((7))"}),
        install_plugin(tmp_path, "more", PLUGIN),
    )
    with testbed(server=server).patched() as lab, serve(lab, model, variables=variables) as live:
        said = Asker(live)(CHAT, "Hi", tools=slips.tools_for(CHAT, slips.SCHEMAS), stream=True)
    assert (said.calls, said.text, said.finish) == ([("peek", {"depth": 7})], "", "tool_calls")
