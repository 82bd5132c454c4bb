"""Random histories go through each API to real templates, on the real servers."""

import os
import random
import re

import pytest
from histories import FAMILIES, TOOLS, History
from support import EVERY_SERVER, install_plugin

from fixserve_compat.agents.helper import CHAT, MESSAGES, RESPONSES
from fixserve_compat.agents.scripted import scripted_model, serve

COUNT = int(os.environ.get("TEST_HISTORIES", 8))
FORMS = {CHAT: History.as_chat, MESSAGES: History.as_messages, RESPONSES: History.as_responses}
# A Python server renders several texts for a request. The one with the most words is its prompt.
SPY = """
import os
from pathlib import Path
from fixserve import Fix, Wrap, hookimpl

def note(wrapped, _, *arguments, **options):
    text, path = wrapped(*arguments, **options), Path("prompt.txt")
    if not path.exists() or text.count("Word") >= path.read_text().count("Word"):
        path.write_text(text)
    return text

@hookimpl
def fixserve_fixes():
    wrap = Wrap("jinja2:Template.render", note)
    return [Fix(id=os.environ["SPY"], symptom="None.", wraps=[wrap])]
"""
# CI has each template on a native server, and on one of the Python servers in turn.
IN_CI = {("llama-server", name) for name in FAMILIES}
IN_CI |= {(EVERY_SERVER[index % 3], name) for index, name in enumerate(FAMILIES)}


@pytest.mark.parametrize(
    ("server", "template"),
    [
        pytest.param(*pair, marks=pytest.mark.full if pair in IN_CI else pytest.mark.slow)
        for pair in ((server, name) for server in EVERY_SERVER for name in FAMILIES)
    ],
)
def test_none_is_refused_and_every_text_reaches_the_prompt(testbed, tmp_path, server, template):
    name, _, version = server.partition("@")
    if is_native := name == "llama-server":
        flags, variables = ("-np", 1), {"LLAMA_SERVER_SLOTS_DEBUG": "1"}
    else:
        flags, variables = (), install_plugin(tmp_path, "spy", SPY) | {"SPY": f"{name}.spy"}
    text = "<|channel|>final<|message|>Fine." if "gpt-oss" in template else "Fine."
    model, chance, faults = scripted_model({"": text}, template), random.Random(template), []
    with (
        testbed(version, name).patched() as lab,
        serve(lab, model, *flags, variables=variables) as live,
    ):
        for route, form in [*FORMS.items()] * COUNT:
            history, seen = History(chance, cuts=route != MESSAGES), lab.directory / "prompt.txt"
            seen.unlink(missing_ok=True)
            reply = live.post(route, body := {"model": "default_model", **form(history)})
            if reply.status != 200:
                faults.append(f"{route} {reply} {body}")
                continue
            slots = live.get("/slots").events[0] if is_native else None
            prompt = slots[0]["prompt"] if slots else seen.read_text()
            if lost := [text for text in history.texts if text not in prompt]:
                faults.append(f"{route} lost {lost} of {body}")
    assert not faults, f"{len(faults)}: {min(faults, key=len)}"


@pytest.mark.parametrize(
    "server", ["mlx-lm", *(pytest.param(s, marks=pytest.mark.slow) for s in EVERY_SERVER[1:4])]
)
def test_a_template_that_insists_on_reasoning_gets_each_turn_whole(testbed, tmp_path, server):
    if is_native := server == "llama-server":
        flags, variables = ("-np", 1), {"LLAMA_SERVER_SLOTS_DEBUG": "1"}
    else:
        flags, variables = (), install_plugin(tmp_path, "spy", SPY) | {"SPY": f"{server}.spy"}
    history = History(random.Random(0), cuts=False)
    call = history.call()
    result = {"role": "tool", "tool_call_id": call["id"], "content": "WordOfTheResult"}
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    with (
        testbed(server=server).patched() as lab,
        serve(
            lab, scripted_model({"": "Fine."}, "IFM-K2-Horizon"), *flags, variables=variables
        ) as live,
    ):
        for reasoning in ("", "WordOfTheThought"):
            said = turn | {"reasoning_content": reasoning} if reasoning else turn
            messages = [{"role": "user", "content": "WordOfTheUser"}, said, result]
            reply = live.chat(messages, model="default_model", tools=TOOLS, max_tokens=1)
            assert reply.ok, reply
            slots = live.get("/slots").events[0] if is_native else None
            prompt = slots[0]["prompt"] if slots else (lab.directory / "prompt.txt").read_text()
            assert "user\nWordOfTheUser<|ifm|im_end|>" in prompt
            assert re.search(rf"{reasoning} ?</ifm\|think>\s*<ifm\|tool_calls>", prompt)
            assert "tool\nWordOfTheResult<|ifm|im_end|>" in prompt
