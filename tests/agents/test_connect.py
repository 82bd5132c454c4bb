"""`fixserve connect` keeps the user's files and keys to the user."""

import json
import os
import re
import shlex
import socket
import sys

import pytest
from support import FIXSERVE, run, snapshot, write

from fixserve_compat.agents.programs import PROGRAMS, folders_with
from fixserve_compat.agents.recorder import recording
from fixserve_compat.agents.running import FINISHED, obedient_model, run_agent, run_shut_off
from fixserve_compat.agents.scripted import CONTEXT

SERVER, OWN_KEY = "llama-server@9222", "the-servers-key"
SECRET = "sk-ant-api03-CLOUDSECRET"
KEY_VARIABLES = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN")
KEY_VARIABLES += ("OPENAI_API_KEY", "CODEX_API_KEY", "AIDER_OPENAI_API_KEY")
IN_A_TERMINAL = "import pty, sys; pty.spawn(sys.argv[1:])"
LOGIN = {"accessToken": SECRET, "expiresAt": 2**42, "scopes": ["user:inference"]}
# Where each agent keeps a key, and settings that name another model.
USERS_FILES = {
    ".claude/settings.json": json.dumps(
        {
            "apiKeyHelper": f"echo {SECRET}",
            "model": "cloud",
            "env": {"ANTHROPIC_API_KEY": SECRET, "ANTHROPIC_CUSTOM_HEADERS": f"X-Key: {SECRET}"},
        }
    ),
    ".claude/.credentials.json": json.dumps({"claudeAiOauth": LOGIN}),
    ".codex/config.toml": 'model = "cloud"\n',
    ".codex/auth.json": json.dumps({"OPENAI_API_KEY": SECRET}),
    ".config/opencode/opencode.json": json.dumps({"$schema": "any", "model": "openai/cloud"}),
    ".local/share/opencode/auth.json": json.dumps({"openai": {"type": "api", "key": SECRET}}),
    ".pi/agent/auth.json": json.dumps({"openai": {"type": "api_key", "key": SECRET}}),
    ".pi/agent/settings.json": json.dumps({"defaultProvider": "openai", "defaultModel": "cloud"}),
    ".qwen/settings.json": json.dumps(
        {
            "$version": 4,
            "security": {"auth": {"selectedType": "openai", "apiKey": SECRET}},
            "model": {"name": "cloud", "generationConfig": {"customHeaders": {"X-Key": SECRET}}},
        }
    ),
    ".aider.conf.yml": f"openai-api-key: {SECRET}\nmodel: cloud\n",
    ".env": f"OPENAI_API_KEY={SECRET}\n",
}


def connect(server, *arguments, **options):
    return run(FIXSERVE, "connect", "--url", server.url, *arguments, **options)


@pytest.mark.parametrize(
    "agent",
    [
        pytest.param(n, marks=pytest.mark.full if n == "claude" else pytest.mark.slow)
        for n in PROGRAMS
    ],
)
def test_no_cloud_key_reaches_the_server_and_no_setting_changes(running, folder, agent):
    files = {write(folder / "home" / name, text): text for name, text in USERS_FILES.items()}
    variables = dict.fromkeys(KEY_VARIABLES, SECRET)
    done = run_agent(agent, running(SERVER, obedient_model()), folder, variables=variables)
    assert FINISHED in done.output, done.output
    assert [each.path for each in done.requests if "CLOUDSECRET" in repr(each)] == []
    assert [path for path, text in files.items() if path.read_text() != text] == []


@pytest.mark.full
@pytest.mark.parametrize("agent", PROGRAMS)
def test_print_gives_a_script_with_the_model_and_its_context(running, folder, agent):
    server = running(SERVER, obedient_model())
    done = connect(server, agent, "--print", "--", "two words", cwd=folder)
    assert (done.returncode, snapshot(folder)) == (0, {})
    assert all(word in done.stdout for word in (server.url, "model.gguf", str(CONTEXT)))
    assert shlex.split(done.stdout)[-1] == "two words"
    assert run("sh", "-n", input=done.stdout).returncode == 0


@pytest.mark.full
def test_print_with_no_agent_gives_what_other_clients_ask_for(running):
    server = running(SERVER, obedient_model(), "--api-key", OWN_KEY)
    done = connect(server, "--print", env={"FIXSERVE_API_KEY": OWN_KEY})
    _, *sections = done.stdout.split("\n\n")
    names = [re.match("[\\w ]+", section)[0] for section in sections]
    assert names == ["Cline", "Zed", "Continue", "Open WebUI"]
    assert all(f"{server.url}/v1" in section and "model.gguf" in section for section in sections)
    assert [str(CONTEXT) in section for section in sections] == [True, True, True, False]
    assert [OWN_KEY in section for section in sections] == [True, False, True, True]
    assert json.loads(sections[1].partition("\n")[2])["language_models"]


@pytest.mark.slow
def test_interactive_claude_code_is_not_in_auto_mode_and_asks_for_no_title(running, folder):
    work = write(folder / "work/file", "").parent
    known = {
        "hasCompletedOnboarding": True,
        "projects": {str(work): {"hasTrustDialogAccepted": True}},
    }
    home = write(folder / "home/.claude.json", json.dumps(known)).parent
    path = os.pathsep.join([*map(str, folders_with("claude")), "/usr/bin", "/bin"])
    with recording(running(SERVER, obedient_model()), folder) as proxy:
        command = [str(FIXSERVE), "connect", "claude", "--url", f"http://127.0.0.1:{proxy.port}"]
        in_a_terminal = [sys.executable, "-c", IN_A_TERMINAL, *command, "--", "Say hello to me."]
        variables = {"HOME": str(home), "PATH": path, "TERM": "xterm"}
        done = run_shut_off(in_a_terminal, proxy, work, variables, seconds=30)
    screen = re.sub(r"\x1b\[[0-9;?<>]*[a-zA-Z]|\s", "", done.output)
    assert ("Hello." in screen, "automode" in screen.lower()) == (True, False), screen
    posts = [each for each in done.requests if each.data and "count" not in each.path]
    assert posts == done.turns


@pytest.mark.full
def test_the_agents_status_is_passed_on_and_its_files_are_removed(running, folder):
    write(folder / "bin/claude", '#!/bin/sh\necho "$2"; exit 7\n').chmod(0o755)
    variables = {"PATH": str(folder / "bin"), "TMPDIR": str(folder)}
    done = connect(running(SERVER, obedient_model()), "claude", env=variables)
    assert (done.returncode, done.stdout.startswith(str(folder))) == (7, True)
    assert [path.name for path in folder.iterdir()] == ["bin"]


@pytest.mark.full
def test_each_mistake_gets_its_remedy(running, folder, request):
    server = running(SERVER, obedient_model(), "--api-key", OWN_KEY)
    unused = socket.socket()
    request.addfinalizer(unused.close)
    unused.bind(("127.0.0.1", 0))
    for arguments, words in (
        ((), "--api-key"),
        (("--api-key", OWN_KEY, "--model", "none"), "lists no model 'none'"),
        (("--api-key", OWN_KEY), "npm install -g @openai/codex"),
        (("--api-key", OWN_KEY, "--context", 4096), "too small for codex, which needs at least 2"),
        (("-p", "hi"), "codex -- -p"),
        (("--url", f"http://127.0.0.1:{unused.getsockname()[1]}"), "fixserve launch AGENT MODEL"),
    ):
        done = connect(server, "codex", *arguments, env={"PATH": str(folder)})
        assert (done.returncode != 0, words in done.stderr) == (True, True), done.stderr
