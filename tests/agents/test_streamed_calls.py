"""A long call is streamed as it is written, and is never run if it breaks off."""

import json
import signal

import pytest
from official_types import validate
from support import EVERY_SERVER, install_plugin

from fixserve.protocol.events import ToolCall
from fixserve.protocol.paths import objects_in
from fixserve.protocol.request import dialect_of
from fixserve_compat import LiveServer
from fixserve_compat.agents.helper import CHAT, MESSAGES, RESPONSES, Asker
from fixserve_compat.agents.recorder import recording
from fixserve_compat.agents.running import FINISHED, run_agent, task_of
from fixserve_compat.agents.scripted import after_thinking, qwen_call, scripted_model, serve
from fixserve_compat.agents.slips import limited, tools_for

pytestmark = pytest.mark.full
ROUTES = [CHAT, MESSAGES, RESPONSES]
TEXT = {"type": "string"}
SCHEMAS = {"write": {"type": "object", "properties": {"path": TEXT, "content": TEXT}}}


def source_file(lines):
    return "".join(
        f"say{n}(\"caf\u00e9 \\{n}\", '{n}' < {n * 7})  # {n}\n    " for n in range(lines)
    )


ARGUMENTS = {"path": "a.py", "content": source_file(20) + "pass\n"}
CALL = qwen_call("write", **ARGUMENTS)


def writing_model():
    texts = {"": f"Here.\n\n{CALL}", "CUE_STOPS": CALL[: CALL.index("say18")]}
    return scripted_model({cue: after_thinking("Hm.", text) for cue, text in texts.items()})


def pieces_of_calls(route, said):
    events = objects_in(said.reply.events)
    pieces = (piece for event in events for piece in dialect_of(route).content(event))
    return [piece for piece in pieces if isinstance(piece, ToolCall) and piece.arguments]


@pytest.fixture(params=EVERY_SERVER)
def ask(request, running, folder):
    """Asks with the tool, and afterwards holds each reply to the APIs' official types."""
    with recording(running(request.param, writing_model()), folder) as proxy:

        def asking(route, cue, limit=400, **body):
            body = {
                "tools": tools_for(route, SCHEMAS),
                **limited(route, limit),
                **body,
            }
            return Asker(LiveServer(proxy.port))(route, cue, **body)

        yield asking
    assert validate(proxy.requests)


def test_a_long_call_comes_in_pieces_that_add_up_to_it(ask):
    for route in ROUTES:
        said = ask(route, "Hi", stream=True)
        assert (said.text, said.calls) == ("Here.", [("write", ARGUMENTS)]), route
        assert len(pieces_of_calls(route, said)) > 20, route
        assert ask(route, "Hi").calls == said.calls


def test_a_required_call_is_streamed_too(ask):
    said = ask(CHAT, "Hi", stream=True, tool_choice="required")
    assert said.calls == [("write", ARGUMENTS)]
    assert len(pieces_of_calls(CHAT, said)) > 20


def test_the_free_text_of_a_custom_tool_is_streamed(running):
    text = ARGUMENTS["content"]
    model = scripted_model({"": after_thinking("Hm.", qwen_call("patch", input=text))})
    tools = [{"type": "custom", "name": "patch", "description": "Applies a patch."}]
    said = Asker(running("llama-server", model))(
        RESPONSES, "Hi", tools=tools, stream=True, max_output_tokens=400
    )
    kind = "response.custom_tool_call_input.delta"
    deltas = [
        event["delta"] for event in objects_in(said.reply.events) if event.get("type") == kind
    ]
    assert ("".join(deltas), said.last["output"][-1]["input"]) == (text, text)
    assert len(deltas) > 20


@pytest.mark.parametrize(("cue", "limit"), [("Hi", 70), ("CUE_STOPS", 400)])
def test_a_call_that_breaks_off_never_closes_and_the_stream_fails(ask, cue, limit):
    whole = json.dumps(ARGUMENTS, ensure_ascii=False)
    for route in ROUTES:
        said = ask(route, cue, limit, stream=True)
        arguments = "".join(piece.arguments for piece in pieces_of_calls(route, said))
        assert len(arguments) > 300, route
        assert whole.startswith(arguments), route
        assert "say" not in said.text, route
        assert "broke off before it was whole" in str(said.reply.error), route
        assert said.finish == ("length" if route == CHAT else ""), route
    not_streamed = ask(CHAT, "Hi", 70)
    assert (not_streamed.calls, not_streamed.finish) == ([], "length")
    assert "say5" in not_streamed.text


FILE = source_file(460) + "pass\n"
WRITES = {
    "claude": qwen_call("Write", file_path="made.py", content=FILE),
    "codex": qwen_call("exec_command", cmd=f"cat > made.py <<'END'\n{FILE}END"),
    "opencode": qwen_call("write", filePath="made.py", content=FILE),
    "pi": qwen_call("write", path="made.py", content=FILE),
}
# It makes each token of llama-server take a second.
SLOWING = """
import asyncio
from fixserve import Fix, hookimpl
from fixserve.gateway.backend import Layer, Place

class Slowing(Layer):
    place = Place.ATTEMPT

    async def relay(self, request, call_next):
        async for chunk in call_next(request):
            await asyncio.sleep(1)
            yield chunk

@hookimpl
def fixserve_fixes():
    return [Fix(id="llama-server.slowing", symptom="None.", layers=["slowing:Slowing"])]
"""


def model_that_writes(agent, call):
    scripts = {"": "Hello.", task_of(agent): call, "<tool_response>": FINISHED}
    return scripted_model(
        {cue: after_thinking("So.", text) for cue, text in scripts.items()}, context=2**17
    )


def each_agent(*in_ci):
    return pytest.mark.parametrize(
        "agent",
        [pytest.param(name, marks=() if name in in_ci else pytest.mark.slow) for name in WRITES],
    )


@each_agent()
def test_an_agent_writes_20_kb_from_a_streamed_call(running, folder, agent):
    assert len(FILE.encode()) > 20_000
    run = run_agent(agent, running("llama-server", model_that_writes(agent, WRITES[agent])), folder)
    assert (run.status, FINISHED in run.output) == (0, True), run.output
    assert (folder / "work" / "made.py").read_bytes() == FILE.encode()


@each_agent("pi")
def test_an_agent_runs_nothing_of_a_call_that_breaks_off(running, folder, agent):
    cut = WRITES[agent][: WRITES[agent].index("say20(")]
    run = run_agent(
        agent, running("llama-server", model_that_writes(agent, cut)), folder, seconds=120
    )
    assert run.status != -signal.SIGKILL, "it asks again without end"
    assert list((folder / "work").iterdir()) == []
    has_asked_again = len(run.turns) > 1
    assert has_asked_again or "broke off" in run.output, run.output


@pytest.mark.slow
def test_claude_code_finishes_a_call_that_takes_12_minutes(testbed, folder, tmp_path):
    """The slowness is injected, between the server and all else in the gateway."""
    model = model_that_writes("claude", WRITES["claude"])
    variables = install_plugin(tmp_path, "slowing", SLOWING)
    with (
        testbed(server="llama-server").patched() as lab,
        serve(lab, model, variables=variables) as live,
    ):
        run = run_agent("claude", live, folder, seconds=1200)
    first, _ = run.turns
    assert first.usage.generated > 12 * 60
    assert (folder / "work" / "made.py").read_bytes() == FILE.encode()
