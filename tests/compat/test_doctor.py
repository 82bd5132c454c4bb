"""The doctor finds the known faults of each unpatched server, and none under fixserve."""

import json

import pytest
from support import FIXSERVE, run
from tiers import slow

from fixserve_compat.agents import scripted
from fixserve_compat.doctor import agents
from fixserve_compat.doctor.answers import penalties_on_cache_hits
from fixserve_compat.doctor.examine import examine, probes
from fixserve_compat.doctor.recomputing import judge_by_time
from fixserve_compat.doctor.server_probe import ServerProbe
from fixserve_compat.harness.live import free_port
from fixserve_compat.llama_cpp.serving import smollm_gguf
from fixserve_compat.llama_server.serving import serve
from fixserve_compat.mlx_lm import serving as mlx_lm
from fixserve_compat.mlx_lm.models import smollm
from fixserve_compat.soak.subjects import SUBJECTS

KNOWN = {
    ("mlx-lm", "0.32.2"): {"request-checks", "checkpoint-rescue"},
    ("mlx-vlm", "0.8.6"): {"request-checks"},
    ("llama-cpp", "0.3.38"): {"queue-requests", "request-checks", "grammar-guard"},
    ("llama-server", "9222"): {"request-checks", "grammar-guard", "checkpoint-rescue"},
}
# Which of these a tiny model shows depends on its template. They have a test of their own.
FOR_AGENTS = {
    "mlx-lm": {
        "messages-api",
        "responses-api",
        "chat-history",
        "tool-calls",
        "constraints",
        "model-list",
    },
    "mlx-vlm": {"constraints", "model-list"},
    "llama-cpp": {"messages-api", "responses-api", "chat-history", "tool-calls", "model-list"},
    "llama-server": {"chat-history", "tool-calls", "constraints", "context-limit"},
}


def check_diagnosis(server, registry, name, expected, *, patched):
    probe = ServerProbe(f"{server.url}/v1/")
    probe.chance.seed(0)
    probe.server.process = server.process  # so that a dead thread is not waited for
    diagnosis = examine(probe, registry, probes(destructive=True))
    assert (diagnosis.server, diagnosis.patched) == (name, patched)
    expected = set() if patched else {f"{name}.{fix}" for fix in expected}
    # A hot stream may write a byte that is not UTF-8, which unpatched 9222 breaks off at. And on a
    # busy machine, even a tiny model is slow enough for its turns to be told apart by time.
    by_chance = {"llama-server.graceful-decode", "llama-cpp.checkpoint-rescue"}
    by_chance |= {f"{name}.{fix}" for fixes in FOR_AGENTS.values() for fix in fixes}
    found = {answer.fix for answer in diagnosis.faults} - (set() if patched else by_chance)
    if patched and name == "mlx-vlm":  # its cache has no checkpoints for a sliding window
        found.discard(None)
    assert found == expected, diagnosis.as_markdown()
    assert all(answer.requests for answer in diagnosis.faults)


@pytest.mark.full
@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize(
    ("name", "version"),
    [slow(*release) if release[0].startswith("mlx") else release for release in KNOWN],
)
def test_it_finds_the_known_faults_and_no_others(testbed, registry, name, version, patched):
    bed = testbed(version, name)
    with bed.patched() if patched else bed.unpatched() as lab, SUBJECTS[name].start(lab) as server:
        check_diagnosis(server, registry, name, KNOWN[name, version], patched=patched)


@pytest.mark.full
@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize(("name", "version"), KNOWN)
def test_it_answers_the_questions_of_an_agent(testbed, registry, name, version, patched):
    bed = testbed(version, name)
    call = scripted.qwen_call("look", deep="true")
    model = scripted.scripted_model({"": call}, context=1024)
    with bed.patched() if patched else bed.unpatched() as lab, scripted.serve(lab, model) as server:
        chosen = [agents.apis, agents.roles, agents.tool_calls, agents.full_context]
        diagnosis = examine(ServerProbe(server.url), registry, chosen)
    expected = set() if patched else {f"{name}.{fix}" for fix in FOR_AGENTS[name]}
    assert {answer.fix for answer in diagnosis.faults} == expected, diagnosis.as_markdown()
    assert not patched or {answer.verdict for answer in diagnosis.answers} == {"sound"}


def serve_smollm(lab, name):
    if name == "llama-server":
        return lab.serve("-m", smollm_gguf(), "-t", 1)
    if name == "llama-cpp":
        flags = ("--model", smollm_gguf(), "--n_threads", 1, "--n_threads_batch", 1)
        return lab.serve("--host", "127.0.0.1", *flags, ready="/docs", gateway=True)
    return lab.serve("--host", "127.0.0.1", "--model", smollm(lab), gateway=True)


@pytest.mark.slow
@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize(
    ("name", "version", "expected"),
    [
        ("llama-cpp", "0.3.38", {"queue-requests", "request-checks", "grammar-guard"}),
        ("llama-server", "9222", {"request-checks", "grammar-guard"}),
        ("mlx-lm", "0.32.2", {"request-checks", "token-buffer-seed"}),
        ("mlx-vlm", "0.8.6", {"request-checks"}),
    ],
)
def test_it_does_so_on_a_trained_model(testbed, registry, name, version, expected, patched):
    bed = testbed(version, name)
    with bed.patched() if patched else bed.unpatched() as lab, serve_smollm(lab, name) as server:
        check_diagnosis(server, registry, name, expected, patched=patched)


@pytest.mark.parametrize(
    ("seconds", "verdict"),
    [
        ([5, 5.2, 5.1, 4.4, 1.6], "fault"),
        ([5, 0.3, 0.1, 0.2, 0.2], "sound"),
        ([5, 0.3, 6, 0.2, 0.2], "cannot tell"),
        ([0.5, 0.5, 0.5, 0.4, 0.2], "cannot tell"),
    ],
)
def test_without_counts_it_goes_by_time_where_that_is_clear(seconds, verdict):
    assert judge_by_time(dict(enumerate(seconds)), least=0.1)[0] == verdict


@pytest.mark.full
@pytest.mark.parametrize("patched", [False, True])
def test_it_sees_penalties_forget_a_cached_prompt(testbed, registry, patched):
    with (
        testbed().patched() if patched else testbed().unpatched() as lab,
        mlx_lm.serve(lab) as server,
    ):
        probe = ServerProbe(server.url)
        probe.chance.seed(0)
        diagnosis = examine(probe, registry, [penalties_on_cache_hits])
    assert [answer.verdict for answer in diagnosis.answers] == [
        "sound",
        "sound" if patched else "fault",
    ]


def test_the_command_takes_a_key_writes_reports_and_spares_the_server(testbed, tmp_path):
    with testbed("9222", "llama-server").unpatched() as lab, serve(lab, "--api-key", "k") as server:
        denied = run(FIXSERVE, "doctor", server.url)
        report = tmp_path / "report.md"
        done = run(FIXSERVE, "doctor", server.url, "--api-key", "k", "--json", "--markdown", report)
        assert server.get("/health").status == 200
    assert (denied.returncode, "--api-key" in denied.stderr) == (2, True)
    fixes = [answer["fix"] for answer in json.loads(done.stdout)["answers"] if answer["fix"]]
    assert (done.returncode, "llama-server.request-checks" in fixes) == (1, True)
    assert "`fixserve llama-server ARGS`" in report.read_text()
    bodies = [json.loads(line) for line in report.read_text().splitlines() if line[:5] == "    {"]
    assert any("repetition_penalty" in body for body in bodies)


@pytest.mark.parametrize("address", ["ftp://127.0.0.1", "127.0.0.1:port", "", None])
def test_a_bad_address_is_explained(address):
    done = run(FIXSERVE, "doctor", f"127.0.0.1:{free_port()}" if address is None else address)
    assert (done.returncode, "Check the address" in done.stderr) == (2, True)
