"""What the unpatched server delivers as a call stays one, and no call is made up."""

import json

import pytest
from call_texts import WRITERS
from official_types import validate
from puppets import Puppets

from fixserve_compat import LiveServer
from fixserve_compat.agents import tool_choices
from fixserve_compat.agents.helper import CHAT, MESSAGES, RESPONSES, Asker, said_in
from fixserve_compat.agents.recorder import recording
from fixserve_compat.agents.scripted import QWEN, model_in, qwen_call, scripted_model, serve
from fixserve_compat.agents.scripted_writer import FOR_EVER
from fixserve_compat.agents.slips import limited, tools_for

pytestmark = pytest.mark.full
ROUTES = [CHAT, MESSAGES, RESPONSES]
each_way = pytest.mark.parametrize("stream", [False, True])
each_route = pytest.mark.parametrize("route", ROUTES)
each_build = pytest.mark.parametrize(
    "server", ["llama-server", pytest.param("llama-server@9222", marks=pytest.mark.slow)]
)
SCHEMAS = {"read": {"type": "object", "properties": {"path": {"type": "string"}}}}
CALL = qwen_call("read", path="a.py")
READ = ("read", {"path": "a.py"})
LEADS = {
    "CUE_QUOTED": "The error says:\n> file not found\n\n",
    "CUE_PROMPT": ">>> import os\n\n",
    "CUE_BACKTICK": "Mind the ` sign.\n\n",
    "CUE_SPACE": "I will read the file \n\n",
    "CUE_FENCE": "Put ``` around code.\n\n",
}
EXAMPLE = f"Thus:\n~~~\n{qwen_call('read', path='shown.md')}\n~~~\nFor real now."
SCRIPTS = {
    "": "I would rather talk.",
    **{cue: lead + CALL for cue, lead in LEADS.items()},
    "CUE_PLAIN": CALL,
    "CUE_SHOWN": f"Like so:\n```\n{CALL}\n```",
    "CUE_BOTH": f"{EXAMPLE}\n{CALL}",
    "CUE_UNCLOSED": f"Look:\n```py\nx = 1\n\n{CALL}",
    "CUE_ENDLESS": f"<tool_call>\n<function=read>\n<parameter=path>\nxyzzy{FOR_EVER}",
}


def model():
    return scripted_model({cue: f"Hm.</think>{text}" for cue, text in SCRIPTS.items()})


@pytest.fixture
def ask(running, folder, server):
    """Asks with the tools, and afterwards holds each reply to the APIs' official types."""
    with recording(running(server, model()), folder) as proxy:

        def asking(route, cue, limit=200, schemas=SCHEMAS, **body):
            body = {"tools": tools_for(route, schemas), **limited(route, limit), **body}
            return Asker(LiveServer(proxy.port))(route, cue, **body)

        yield asking
    assert validate(proxy.requests)


@each_build
@each_route
@each_way
def test_llama_server_delivers_a_call_after_any_ordinary_text(ask, route, stream):
    calls = {cue: ask(route, cue, stream=stream).calls for cue in LEADS}
    assert calls == {cue: [READ] for cue in LEADS}
    assert ask(route, "CUE_SHOWN", stream=stream).calls == []


@pytest.mark.parametrize(
    "server",
    [
        "llama-server@9222",
        pytest.param("llama-server@1!1.0.0", marks=[pytest.mark.full, pytest.mark.slow]),
    ],
)
@each_route
@each_way
def test_llama_server_delivers_the_call_after_an_example(ask, route, stream):
    said = ask(route, "CUE_BOTH", stream=stream, temperature=0.7)
    assert (said.calls, said.text, said.reasoning) == ([READ], EXAMPLE, "Hm.")
    assert ask(route, "CUE_UNCLOSED", stream=stream).calls == [READ]


@pytest.mark.parametrize("server", ["llama-cpp", pytest.param("mlx-vlm", marks=pytest.mark.slow)])
def test_a_python_server_delivers_a_call_after_any_ordinary_text(testbed, server):
    with testbed(server=server).patched() as lab, serve(lab, model(), gateway=False) as live:
        asking = Asker(live, model_in(lab, model()))
        tools = tools_for(CHAT, SCHEMAS)
        calls = {cue: asking(CHAT, cue, tools=tools).calls for cue in [*LEADS, "CUE_SHOWN"]}
    assert calls == {**{cue: [READ] for cue in LEADS}, "CUE_SHOWN": []}


@each_build
@each_route
@each_way
def test_a_whole_call_just_before_the_limit_is_delivered(ask, route, stream):
    tokens = ask(CHAT, "CUE_PLAIN").usage.generated
    said = ask(route, "CUE_PLAIN", limit=tokens - 1, stream=stream)
    assert (said.calls, said.finish) == ([READ], "length")


@each_build
@each_route
@each_way
def test_the_text_of_a_call_that_the_limit_cuts_arrives_once(ask, route, stream):
    said = ask(route, "CUE_ENDLESS", limit=20, stream=stream)
    assert (said.calls, said.finish, said.text.count("xyzzy")) == ([], "length", 1)
    if route == MESSAGES:  # whose clients also take the text that a block starts with
        assert json.dumps(said.reply.events).count("xyzzy") == 1


@each_build
@each_route
@each_way
def test_no_tool_is_chosen_for_a_model_that_does_not_choose(ask, route, stream):
    names = [f"{letter}_q7z_x9k_w3j_v5h_u1g_t8f_s2d_r6c_p4b_o0a" for letter in "ab"]
    schemas = {name: {"type": "object", "properties": {}} for name in names}
    required = {"type": "any"} if route == MESSAGES else "required"
    said = ask(route, "Hi", limit=20, schemas=schemas, tool_choice=required, stream=stream)
    assert (said.calls, said.finish) == ([], "length")
    assert said.text.startswith("I would rather talk.")


def choices_in(said):
    """Return each choice of a chat completion as if it were a reply of its own."""
    choices = []
    for index in sorted({choice["index"] for choice in said.reply.choices}):
        events = [{"choices": [c]} for c in said.reply.choices if c["index"] == index]
        one = said_in(CHAT, type(said.reply)(events=events))
        choices.append((one.reasoning, one.text, one.calls, one.finish))
    return choices


@each_build
@each_way
@pytest.mark.parametrize(
    ("cue", "body"),
    [
        ("CUE_ENDLESS", {"limit": 20}),
        ("CUE_SHOWN", {}),
        ("CUE_BOTH", {}),
        ("CUE_QUOTED", {}),
        ("Hi", {"tool_choice": "required", "limit": 60, "schemas": tool_choices.SCHEMAS}),
    ],
)
def test_each_of_two_choices_is_what_one_would_be(ask, cue, body, stream):
    (single,) = choices_in(ask(CHAT, cue, stream=stream, **body))
    both = ask(CHAT, cue, n=2, stream=stream, **body)
    assert choices_in(both) == [single, single]
    assert bool(single[2]) == (cue in ("CUE_BOTH", "CUE_QUOTED", "Hi"))
    assert both.reply.events.count("[DONE]") == stream
    assert not stream or both.reply.events[-1] == "[DONE]"


def in_json(path):
    return WRITERS["json"]("read", {"path": path})


# llama-server has no parser for this template's calls, so it passes them on as text.
SMOLLM = "HuggingFaceTB-SmolLM3-3B"
WITH_A_BROKEN_CALL = [in_json("a"), "\n" + in_json("b").replace('h":', 'h"'), "\n" + in_json("c")]


def test_llama_server_delivers_the_whole_calls_around_a_broken_one(testbed):
    puppets = Puppets({SMOLLM: [WITH_A_BROKEN_CALL]})
    tools = tools_for(CHAT, SCHEMAS)
    with testbed(server="llama-server").patched() as lab, puppets.served_by(lab) as say:
        for stream in (True, False):
            said = say(SMOLLM, WITH_A_BROKEN_CALL, tools=tools, stream=stream)
            assert said.calls == [("read", {"path": "a"}), ("read", {"path": "c"})]
            assert said.text == WITH_A_BROKEN_CALL[1].strip()
        # The model has called, so it is not asked for another call.
        required = say(SMOLLM, WITH_A_BROKEN_CALL[:1], tools=tools, tool_choice="required")
        assert required.calls == [("read", {"path": "a"})]


@pytest.mark.parametrize(
    ("version", "ways"),
    [
        ("9222", [(CHAT, False), (RESPONSES, False)]),
        pytest.param(
            "1!1.0.0",
            [(CHAT, False), (RESPONSES, False), (MESSAGES, False), (MESSAGES, True)],
            marks=[pytest.mark.full, pytest.mark.slow],
        ),
    ],
)
def test_a_reply_that_cannot_be_replayed_is_continued_in_its_code_block(testbed, version, ways):
    """The puppet says its first words in a random order, and only a stream gets a seed.

    With a strict tool the server's grammar stays on.
    """
    template, words = "Qwen-Qwen3-0.6B", [f"word{number} " for number in range(12)]
    reply = [*words, "\n```json\n", in_json("shown.md"), "\n```\nNow.\n", in_json("a.py")]
    puppets = Puppets({template: [reply]})
    dictated = puppets.dictation(template, reply) | {"temperature": 0.001, "max_tokens": 200}
    dictated["logit_bias"] |= dict.fromkeys([*dictated["logit_bias"]][: len(words)], 1.5)
    with testbed(version, "llama-server").patched() as lab, puppets.served_by(lab) as say:
        for route, stream in ways:
            body = {
                "tools": tools_for(route, SCHEMAS, strict=True),
                "extra_params": dictated,
                **dictated,
            }
            said = say(template, reply, route, stream=stream, **body)
            assert said.calls == [READ], said
            # A puppet starts over in each request, which shows that this one was continued.
            assert said.text.count("word0") == (1 if stream else 2)
            assert said.text.endswith(f"{in_json('shown.md')}\n```\nNow.")


LFM, GEMMA, GLM, MINIMAX = "LFM2.5-8B-A1B", "google-gemma-4-31B-it", "GLM-4.6", "MiniMax-M2"
TYPED = {"count": "INTEGER", "flag": "BOOLEAN", "ratio": "float", "label": "STRING"}
TYPED |= {"items": "list", "size": "uint32", "free": "any"}
WRITTEN = {"count": "5", "flag": "True", "ratio": "1.5", "label": "7", "items": "[1]"}
WRITTEN |= {"size": "007", "free": "3"}
VALUES = {"count": 5, "flag": True, "ratio": 1.5, "label": "7", "items": [1], "size": 7, "free": 3}
MINIMAX_CALL = '<minimax:tool_call>\n<invoke name="read">\n<parameter name="path">a.py</parameter>'
# Each has the template, the model's reply, and the calls, the text and the reasoning in it.
ON_MLX_LM = {
    "text right after a call": (
        LFM,
        ["<|tool_call_start|>[read(path='a.py')]<|tool_call_end|>", "**Saving** it."],
        ([READ], "**Saving** it.", ""),
    ),
    "three backticks in a sentence": (
        QWEN,
        ["Hm.</think>Put ``` around code.\n\n", CALL],
        ([READ], "Put ``` around code.", "Hm."),
    ),
    "a block that is never closed": (
        QWEN,
        ["Hm.</think>```python\nx = 1\n\n", CALL],
        ([READ], "```python\nx = 1", "Hm."),
    ),
    "types by other names": (
        QWEN,
        ["Hm.</think>", qwen_call("typed", **WRITTEN)],
        ([("typed", VALUES)], "", "Hm."),
    ),
    "a second thought": (
        GEMMA,
        [
            "<|channel>thought\nOne.<channel|>",
            "It is 4.",
            "<|channel>thought\nTwo.<channel|>",
            " Sure.",
        ],
        ([], "It is 4. Sure.", "One.\nTwo."),
    ),
    "a form that only the server's parser knows": (
        GLM,
        ["<tool_call>read path=a.py</tool_call>"],
        ([READ], "", ""),
    ),
    "no closing tag in the server's own format": (
        MINIMAX,
        ["Hm.</think>", f"{MINIMAX_CALL}\n</invoke>"],
        ([READ], "", "Hm."),
    ),
}


@pytest.fixture(scope="module")
def on_mlx_lm(testbed):
    """Gives two functions that have a model say a reply: on the unpatched server, and patched."""
    replies = {}
    for template, reply, _ in ON_MLX_LM.values():
        replies.setdefault(template, []).append(reply)
    puppets = Puppets(replies)
    with (
        testbed().unpatched() as bare_lab,
        testbed().patched() as patched_lab,
        puppets.served_by(bare_lab) as bare,
        puppets.served_by(patched_lab) as patched,
    ):
        yield bare, patched


@each_way
@pytest.mark.parametrize("name", ON_MLX_LM)
def test_mlx_lm_gives_what_it_gives_unpatched(on_mlx_lm, name, stream):
    template, reply, expected = ON_MLX_LM[name]
    properties = {key: {"type": kind} for key, kind in TYPED.items()}
    tools = tools_for(CHAT, {**SCHEMAS, "typed": {"type": "object", "properties": properties}})
    for say in on_mlx_lm:
        said = say(template, reply, tools=tools, stream=stream)
        assert json.dumps((said.calls, said.text, said.reasoning)) == json.dumps(expected)
