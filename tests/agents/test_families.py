"""One family of each format calls a tool end to end, on each server."""

import json

import pytest
from ordinary_text import variables_of
from real_templates import markup_of, renderer
from round_trip import SCHEMAS, written

from fixserve.protocol.openai import tool_call
from fixserve_compat.agents.helper import CHAT, MESSAGES, RESPONSES, Asker, user
from fixserve_compat.agents.scripted import model_in, scripted_model, serve
from fixserve_compat.agents.slips import limited, tools_for

SERVERS = ["mlx-lm", "mlx-vlm", "llama-cpp", "llama-server"]
FORMATS = {
    "JSON in tags": "Qwen-Qwen3-0.6B",
    "JSON without tags": "meta-llama-Llama-3.1-8B-Instruct",
    "a list in JSON": "NVIDIA-Nemotron-Nano-v2",
    "a name before JSON": "moonshotai-Kimi-K2",
    "Mistral's marks": "unsloth-mistral-Devstral-Small-2507",
    "Gemma's quotes": "google-gemma-4-31B-it",
    "Python's syntax": "LFM2.5-Instruct",
    "Qwen's tags": "Qwen3.5-4B",
    "GLM's tags": "GLM-4.7-Flash",
    "learnt tags": "MiniMax-M2",
    "tags with types": "deepseek-ai-DeepSeek-V4",
    "tags with CDATA": "openbmb-MiniCPM5-1B",
    "nested tags": "MiniMax-M3",
    "channels": "openai-gpt-oss-120b",
    "messages with tags": "muse-glimmer",
    "messages with JSON": "thinkingmachines-Inkling",
}
IN_CI = {
    ("mlx-lm", "learnt tags"),
    ("llama-cpp", "nested tags"),
    ("llama-server", "Qwen's tags"),
    ("llama-server", "channels"),
}
LINES = "".join(f"  say{n}(\"it's\", <{n}> & '{n}')\n" for n in range(24))


def script_of(template, call):
    """Return a reply with a call, after a thought if the prompt has opened one."""
    markup = markup_of(template)
    prompt = renderer(template, **variables_of(template))([user("Hi")], tools_for(CHAT, SCHEMAS))
    thought = f"Hm.{markup.thinking[1]}" if markup.is_reasoning_after(prompt) else ""
    text = written(template, [call]).removesuffix("<|tool_response>")
    if "Inkling" in template:  # its turn ends only after the mark that ends each message
        text += markup.thinking[1]
    return thought + (f" {text}" if text.startswith("to=") else text)


@pytest.mark.parametrize(
    ("server", "name"),
    [
        pytest.param(*pair, marks=pytest.mark.full if pair in IN_CI else pytest.mark.slow)
        for pair in ((server, name) for server in SERVERS for name in FORMATS)
    ],
)
def test_a_file_that_shows_a_call_arrives_exactly(testbed, server, name):
    template = FORMATS[name]
    # llama-server's own grammar stays on for these, and ends a value at its first closing tag.
    is_shown = not (server == "llama-server" and name == "messages with tags")
    shown = (
        written(template, [("remove", {"path": "x"})]) if is_shown and name != "channels" else ""
    )
    call = ("write", {"path": "a.py", "content": f"{LINES}{shown}\nThe end.\n"})
    model = scripted_model({"": script_of(template, call)}, template)
    with testbed(server=server).patched() as lab, serve(lab, model) as live:
        ask = Asker(live, model_in(lab, model))
        thinking = {"chat_template_kwargs": variables_of(template)}
        for route, stream in ((CHAT, False), (CHAT, True), (MESSAGES, True), (RESPONSES, True)):
            body = {"tools": tools_for(route, SCHEMAS), **limited(route, 400), **thinking}
            said = ask(route, "Hi", stream=stream, **body)
            assert (said.calls, said.text) == ([call], ""), (route, stream, said)
            assert not stream or len(said.reply.events) > 15, (route, said.reply.events)
        calling = {
            "role": "assistant",
            "tool_calls": [tool_call("a", "write", json.dumps(call[1]))],
        }
        history = [user("Hi"), calling, {"role": "tool", "tool_call_id": "a", "content": "Done."}]
        later = ask(CHAT, history, tools=tools_for(CHAT, SCHEMAS), max_tokens=1)
        assert later.usage.prompt > said.usage.prompt + 100, later
