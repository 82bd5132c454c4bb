"""`fixserve compat --model`: the counts and the shape of its session, and never the times."""

import json
import struct
from dataclasses import replace
from pathlib import Path

import pytest
from support import FIXSERVE, run

from fixserve_compat.architectures import findings, tables
from fixserve_compat.architectures.findings import Finding, Outcome, Scene, Survey
from fixserve_compat.architectures.session import run as session
from fixserve_compat.architectures.session.results import Session, Side, Turn
from fixserve_compat.architectures.subject import Model
from fixserve_compat.installs.store import cache_directory
from fixserve_compat.llama_cpp.serving import tiny_gguf
from fixserve_compat.storage.serving import model_of

TURNS = [
    *("first turn", "new chat", "next turn", "third turn"),
    *("edit", "after a pause", "after a restart"),
]
RIGHT = Outcome([Scene("edit", "right", 0.0)])


def with_context(gguf, tokens):
    """Return the bytes of a GGUF that says it was trained for that many tokens."""
    data = gguf.read_bytes()
    key = b".context_length" + struct.pack("<I", 4)  # followed by a value of that type, uint32
    at = data.index(key) + len(key)
    return data[:at] + struct.pack("<I", tokens) + data[at + 4 :]


@pytest.mark.server
def test_the_command_counts_a_hybrids_tokens_on_both_sides(tmp_path):
    """With a short context, which the session has to keep to."""
    model = tmp_path / "model.gguf"
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    model.write_bytes(with_context(Path(tiny_gguf("hybrid")), 1024))
    users_cache = cache_directory() / "prompts"
    before = set(users_cache.glob("*"))
    variables = {"TMPDIR": str(scratch), "LLAMA_ARG_THREADS": "1"}

    done = run(FIXSERVE, "compat", "--model", model, "--version", "9222", "--json", env=variables)

    assert done.returncode == 0, done.stderr
    assert "fixserve: after a restart" in done.stderr
    report = json.loads(done.stdout)
    (survey,) = findings.from_json(report)
    bare = survey.session.bare
    patched = survey.session.patched
    for side in (bare, patched):
        assert ([turn.name for turn in side.turns], side.error) == (TURNS, "")
        assert side.peak_memory_bytes > 10**7
        for turn in side.turns:
            assert turn.computed_tokens + turn.reused_tokens == turn.prompt_tokens
            assert turn.prompt_tokens + turn.generated_tokens <= 1024
    system = bare.turn("first turn").prompt_tokens
    assert patched.turn("first turn").computed_tokens > system - 32 > 256
    assert all(turn.reused_tokens > system - 64 for turn in patched.turns[1:])
    assert bare.turn("after a restart").reused_tokens < 32
    figures = {each["name"]: each for each in report["surveys"][0]["session"]["figures"]}
    assert figures["after a restart: computed"]["ratio"] < 0.25
    for name in ("prompt speed", "generation speed", "edit: time to first token", "peak memory"):
        assert figures[name]["ratio"] == figures[name]["patched"] / figures[name]["bare"]
    assert "cores" in survey.session.machine
    assert survey.session.device.startswith(("the CPU", "Metal"))
    assert list(scratch.rglob("prompts")) == []
    assert set(users_cache.glob("*")) == before


@pytest.mark.slow
@pytest.mark.parametrize("server", ["llama-cpp", "mlx-lm", "mlx-vlm"])
def test_each_other_server_tells_its_counts(testbed, server):
    bed = testbed(server=server)
    with bed.unpatched() as lab:
        path = model_of(lab, "hybrid")
    found = session.measure(bed, Model("hybrid", path, is_own=True), lambda step: None)
    assert [turn.name for turn in found.bare.turns] == TURNS
    first = found.patched.turn("first turn").prompt_tokens
    assert found.bare.turn("first turn").prompt_tokens == first
    assert found.bare.turn("after a restart").computed_tokens > first
    assert found.patched.turn("after a restart").computed_tokens < first / 2


def test_a_slow_or_broken_session_is_shown_and_is_no_problem():
    bare = Side([Turn("first turn", 100, 100, 0, 9, 1.0, 1.0), Turn("edit", error="HTTP 500")])
    patched = Side([Turn("first turn", 100, 100, 0, 9, 50.0, 4.0)], error="it hangs")
    timed = Session("a machine", "a device", "resident memory", bare, patched)
    survey = Survey("mlx-lm", "1", [Finding("m", "", 0.0, RIGHT, RIGHT)], {}, timed)
    assert survey.problems == []
    assert findings.from_json(json.loads(json.dumps(findings.as_json([survey])))) == [survey]
    page = tables.as_markdown([survey])
    assert "| prompt speed | 100.0 tokens/s | 2.0 tokens/s | 0.02 |" in page
    assert "| generation speed | 8.0 tokens/s | 2.0 tokens/s | 0.25 |" in page
    assert "| edit: computed | - | - | - |" in page
    assert "Bare, edit: HTTP 500" in page
    assert "Under fixserve, the session ended early: it hangs" in page


def test_a_report_from_before_sessions_opens():
    side = {"scenes": [{"name": "edit", "verdict": "right", "gap": 0.0}], "notes": []}
    finding = {"model": "m", "layout": "", "rounding": 0.0, "bare": side, "patched": side}
    saved = {"server": "mlx-lm", "version": "1", "findings": [finding], "unchecked": {}}
    (survey,) = findings.from_json({"format": 1, "problems": [], "surveys": [saved]})
    assert survey == Survey("mlx-lm", "1", [Finding("m", "", 0.0, RIGHT, RIGHT)], {})


def test_a_server_that_cannot_load_the_model_is_a_problem_unless_it_is_optional():
    survey = Survey("mlx-lm", "1", [], {"m": "Model type not supported"})
    assert survey.problems
    assert not replace(survey, is_optional=True).problems
