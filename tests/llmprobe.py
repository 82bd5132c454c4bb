"""Runs npm's llmprobe, a conformance suite for the three APIs, with no network but its server."""

import json
import os

from fixserve_compat.agents.programs import npm_folders_with
from fixserve_compat.agents.recorder import recording
from fixserve_compat.agents.running import run_shut_off
from fixserve_compat.agents.scripted import after_thinking, qwen_call, scripted_model

PACKAGE = "llmprobe@0.6.12"


def compliant_model():
    """Return a scripted model that makes the calls and writes the JSON that llmprobe asks for."""
    answers = {
        "": "Hello there.",
        "Ada": "Your name is Ada.",
        "get_weather": qwen_call("get_weather", city="Paris"),
        "book_table": qwen_call(
            "book_table", restaurant="Chez Nous", party_size="4", outdoor="true"
        ),
        "<tool_response>": "It is sunny.",
    }
    scripts = {cue: after_thinking("Let me see.", text) for cue, text in answers.items()}
    # mlx-vlm's grammar takes no whitespace before the JSON, and insists on that within it.
    person = 'A person.\n</think>{"name": "Bo", "age": 36}'
    return scripted_model(scripts | dict.fromkeys(("JSON object", "Invent a person"), person))


def report_on(server, folder, *flags):
    """Return llmprobe's report on a server."""
    home, work = folder / "home", folder / "work"
    for each in (home, work):
        each.mkdir()
    path = os.pathsep.join([*map(str, npm_folders_with(PACKAGE)), "/usr/bin", "/bin"])
    report = work / "report.json"
    with recording(server, folder) as proxy:
        command = ["llmprobe", f"http://127.0.0.1:{proxy.port}", "--api-key", "dummy", *flags]
        command += ["--no-bench", "--no-save", "--save", str(report)]
        run = run_shut_off(command, proxy, work, {"HOME": str(home), "PATH": path}, seconds=1800)
    assert report.exists(), run.output[-2000:]
    return json.loads(report.read_text())
