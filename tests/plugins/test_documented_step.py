"""The step that the guide to plugins shows works as it is printed, on a real llama-server."""

import re

from support import FIXSERVE, ROOT, install_plugin, started, write

from fixserve_compat.llama_cpp.serving import tiny_gguf
from fixserve_compat.llama_server.serving import GREEDY_WORDS, USUAL_FLAGS

PLUGIN = """
from fixserve import Fix, hookimpl

@hookimpl
def fixserve_fixes():
    return [Fix(id="llama-server.ask-again", symptom="None.", layers=["my_layers:AskAgain"])]
"""
END_TOKEN = 2


def test_it_asks_again_only_after_an_empty_reply(testbed, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)
    (example,) = (block for block in blocks if "class AskAgain" in block)
    write(tmp_path / "site/my_layers.py", example)
    env = install_plugin(tmp_path / "site", "my_plugin", PLUGIN)
    binary = testbed("9222", "llama-server").environment.binary
    launch = ("--debug", "--binary", binary, "llama-server", "-m", tiny_gguf("dense"), *USUAL_FLAGS)
    chat = [{"role": "user", "content": "Hi"}]
    with started(tmp_path, FIXSERVE, *launch, env=env) as server:
        full = server.chat(chat, max_tokens=3, **GREEDY_WORDS)
        empty = server.chat(chat, max_tokens=3, logit_bias={END_TOKEN: 100})
        server.get("/health")  # a request's steps are logged after its reply has gone
        traces = re.findall(r"request \d+ took (.*)", server.process.log())
    assert (full.ok, bool(full.text), empty.ok, empty.text) == (True, True, True, "")
    assert [trace.count("AskAgain") for trace in traces] == [1, 1]
    assert [trace.count("Sending") for trace in traces] == [1, 2]
