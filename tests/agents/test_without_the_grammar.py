"""llama-server's grammar harms some replies. fixserve uses it only for a call that needs it."""

import pytest
from tiers import full

from fixserve_compat.agents.helper import CHAT, Asker
from fixserve_compat.agents.scripted import after_thinking, qwen_call, scripted_model, serve
from fixserve_compat.agents.slips import tools_for
from fixserve_compat.llama_server.serving import computed_so_far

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
THOUGHT = "".join(f"So{number:04d}. " for number in range(60)).strip()


def model():
    texts = {"": "Hi.", **{cue: text for cue, (text, _) in HARMED.items()}, "CUE_BROKEN": BROKEN}
    scripts = {cue: after_thinking("Hm.", text) for cue, text in texts.items()}
    return scripted_model(scripts | {"CUE_THOUGHTFUL": after_thinking(THOUGHT, BROKEN)})


@pytest.fixture(scope="module", params=["9222", full("1!1.0.0")])
def servers(request, testbed):
    """Gives a function for the unpatched server and one for the patched, which ask with tools."""
    bed = testbed(request.param, "llama-server")
    with (
        bed.unpatched() as bare_lab,
        bed.patched() as patched_lab,
        serve(bare_lab, model()) as bare,
        serve(patched_lab, model(), "--metrics") as patched,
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


@pytest.mark.parametrize("servers", [full("1!1.0.0")], indirect=True)
def test_a_long_thought_is_a_part_of_the_second_prompt(servers):
    _, patched = servers
    before = computed_so_far(patched.server)
    said = patched(CHAT, "CUE_THOUGHTFUL", tools=tools_for(CHAT, SCHEMAS), max_tokens=200)
    assert (said.reasoning, said.calls) == (THOUGHT, [("read", {"path": "a.py"})])
    of_the_first = said.usage.prompt - said.usage.cached
    assert computed_so_far(patched.server) - before > of_the_first + len(THOUGHT) / 4


@pytest.mark.full
def test_arguments_come_in_any_order_where_the_grammar_stays_on(testbed):
    """gpt-oss's call is a message of its own, which the server passes on only under its grammar."""
    header = "<|channel|>commentary to=functions.read<|message|>"
    scripts = {
        "": header + '{"offset": 5, "path": "a.py"}',
        "CUE_UNFIT": header + '{"path": "a.py", "mode": "texts"}',
    }
    channels = scripted_model(scripts, "openai-gpt-oss-120b")
    tools = tools_for(CHAT, SCHEMAS)
    bed = testbed("1!1.0.0", "llama-server")
    said = []
    for lab in (bed.unpatched(), bed.patched()):
        with lab, serve(lab, channels) as server:
            said.append(Asker(server)(CHAT, "Hi", tools=tools, max_tokens=40))
            helped = Asker(server)(CHAT, "CUE_UNFIT", tools=tools, max_tokens=40)
            retries = lab.log().count("under the server's grammar")
    bare, patched = said
    assert bare.calls != patched.calls == [("read", {"offset": 5, "path": "a.py"})]
    assert bare.usage.prompt == patched.usage.prompt
    assert (retries, len(helped.calls)) == (1, 1), helped
