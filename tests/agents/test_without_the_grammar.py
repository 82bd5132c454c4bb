"""llama-server's grammar harms some replies. fixserve uses it only for a call that needs it."""

import pytest
from tiers import full

from fixserve_compat.agents.helper import CHAT, Asker
from fixserve_compat.agents.scripted import after_thinking, qwen_call, scripted_model, serve
from fixserve_compat.agents.slips import tools_for

pytestmark = pytest.mark.server
TEXT = {"type": "string"}
READ = {"path": TEXT, "offset": {"type": "integer"}, "mode": {"enum": ["text", "bytes"]}}
SCHEMAS = {
    "read": {"type": "object", "properties": READ, "required": ["path"]},
    "write": {"type": "object", "properties": {"content": TEXT}, "required": ["content"]},
}
NAMING = "To call one, I write <tool_call>\nand then its name. That is all."
SHOWN = f"Like so:\n{qwen_call('read', path='b')}\n{qwen_call('read', path='c')}\nThe end."
HARMED = {
    "CUE_NAMING": (NAMING, (NAMING, [])),
    "CUE_ORDER": (
        qwen_call("read", offset="5", path="a.py"),
        ("", [("read", {"offset": 5, "path": "a.py"})]),
    ),
    "CUE_SHOWN": (qwen_call("write", content=SHOWN), ("", [("write", {"content": SHOWN})])),
}
# The grammar turns this into a call.
BROKEN = "Now.\n\n" + qwen_call("read", path="a.py").replace("<function=", "<functio=")


def model():
    texts = {"": "Hi.", **{cue: text for cue, (text, _) in HARMED.items()}, "CUE_BROKEN": BROKEN}
    return scripted_model({cue: after_thinking("Hm.", text) for cue, text in texts.items()})


@pytest.fixture(scope="module", params=["9222", full("1!1.0.0")])
def servers(request, testbed):
    """Gives a function for the unpatched server and one for the patched, which ask with tools."""
    bed = testbed(request.param, "llama-server")
    with (
        bed.unpatched() as bare_lab,
        bed.patched() as patched_lab,
        serve(bare_lab, model()) as bare,
        serve(patched_lab, model()) as patched,
    ):
        yield Asker(bare), Asker(patched)


def meaning(ask, cue, stream):
    said = ask(CHAT, cue, tools=tools_for(CHAT, SCHEMAS), max_tokens=120, stream=stream)
    return said.text, said.calls


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("cue", HARMED)
def test_what_the_grammar_harms_arrives_as_it_was_written(servers, cue, stream):
    bare, patched = servers
    assert meaning(bare, cue, stream) != HARMED[cue][1]
    assert meaning(patched, cue, stream) == HARMED[cue][1]


@pytest.mark.parametrize("servers", [full("1!1.0.0")], indirect=True)  # 9222 fails on it
@pytest.mark.parametrize("stream", [False, True])
def test_a_model_that_needs_the_grammar_gets_its_help(servers, stream):
    for ask in servers:
        assert meaning(ask, "CUE_BROKEN", stream) == ("Now.", [("read", {"path": "a.py"})])
