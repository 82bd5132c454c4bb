"""The check of architectures, on one model for each layout of caches."""

import json
import math

import pytest
from support import FIXSERVE, MLX_LM_RELEASES, ROOT, run

from fixserve_compat.architectures import findings, tables
from fixserve_compat.architectures.answers import gap, rounding
from fixserve_compat.architectures.check import check_model
from fixserve_compat.architectures.findings import Finding, Outcome, Scene, Survey
from fixserve_compat.architectures.plan import recipes_of
from fixserve_compat.architectures.subject import Model
from fixserve_compat.llama_cpp.architectures import with_rounding
from fixserve_compat.llama_cpp.serving import smollm_gguf
from fixserve_compat.matrix import docs
from fixserve_compat.mlx_lm.architectures import tiny_architecture

pytestmark = pytest.mark.full

ONE_AT_A_TIME = "Serves one request at a time"
# An architecture, the layout of its caches, whether it is wrong bare, and what the status says.
LAYOUTS = [
    ("qwen3", "KV", False, ""),
    ("gemma3_text", "KV + RotatingKV", False, ""),
    ("olmo_hybrid", "Arrays + KV", True, ""),
    ("mamba", "Arrays", True, ""),
    ("recurrent_gemma", "Arrays + RotatingKV", True, ""),
    ("gear", "Arrays + KV + RotatingKV", False, ""),
    ("baichuan_m1", "(Arrays, KV) + (Arrays, RotatingKV)", True, ""),
    ("falcon_h1", "(Arrays, KV)", False, ""),
    ("longcat_flash_ngram", "(KV, KV) + Arrays", True, ""),
    ("minimax_m3_vl", "(KV)", False, ""),
    ("deepseek_v32", "(KV, KV)", False, ""),
    ("llama4", "ChunkedKV + KV", True, ""),
    ("deepseek_v41", "Layer", False, ""),
    ("minimax_m3_vl", "(KV) + (KV, KV)", True, f"{ONE_AT_A_TIME}, because its sparse attention"),
    ("plamo3", "KV + RotatingKV", True, f"{ONE_AT_A_TIME}, with no prompt cache, because"),
]


def check(bed, name, layout=None):
    with bed.unpatched() as lab:
        models = recipes_of(bed)[name](lab)
    return check_model(bed, next(model for model in models if layout in (None, model.layout)))


@pytest.mark.parametrize(("name", "layout", "wrong_bare", "note"), LAYOUTS)
def test_each_layout_gives_its_cold_answer(testbed, name, layout, wrong_bare, note):
    finding = check(testbed(), name, layout)
    assert finding.patched.verdict == "right", finding.patched.faults
    assert bool(finding.bare.faults) == wrong_bare
    assert [said[: len(note)] for said in finding.patched.notes] == ([note] if note else [])
    computed = {scene.name: scene.computed_tokens for scene in finding.patched.scenes}
    if "no prompt cache" not in note:
        assert computed["batch: new chat"] < 40 < 170 < computed["batch: cold"]
        # This short history arrived cold, so its only checkpoint is the system prompt's.
        can_trim = not any(kind in layout for kind in ("Arrays", "Rotating", "Chunked", "Layer"))
        assert computed["batch: edit"] < (40 if can_trim else 100)


def test_a_quantised_bfloat16_model_only_rounds_and_is_still_batched(testbed):
    finding = check(testbed(), "qwen3_5-4bit")
    assert (finding.patched.faults, finding.patched.notes) == ([], [])
    assert findings.EXACT < finding.rounding < 0.5


def test_an_old_release_is_no_worse_than_bare(testbed):
    assert check(testbed(MLX_LM_RELEASES[0]), "mamba").worse_than_bare == []


@pytest.mark.parametrize("name", ["llama4", "gemma3n"])
def test_an_old_release_gives_the_cold_answer_of_the_newest(testbed, name):
    finding = check(testbed(MLX_LM_RELEASES[0]), name)
    assert finding.patched.verdict == "right", finding.patched.faults
    assert finding.bare.faults


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl", "qwen3_5"])
def test_vision_families_give_their_cold_answer(testbed, name):
    finding = check(testbed(server="mlx-vlm"), name)
    assert (finding.patched.verdict, finding.patched.notes) == ("right", [])
    assert bool(finding.bare.faults) == (name == "qwen3_vl")


@pytest.mark.parametrize("server", ["llama-cpp", "llama-server"])
@pytest.mark.parametrize(
    "kind",
    ["dense", "sliding", "recurrent", "hybrid", pytest.param("chunked", marks=pytest.mark.slow)],
)
def test_each_kind_of_memory_gives_its_cold_answer(testbed, server, kind):
    assert check(testbed(server=server), kind).patched.faults == []


def test_the_command_lists_what_it_could_not_build(tmp_path):
    table = tmp_path / "table.md"
    options = ("--server", "mlx-lm", "--json", "--markdown", table)
    done = run(FIXSERVE, "compat", "--architectures", "gpt2", "phi3small", *options)
    (survey,) = findings.from_json(json.loads(done.stdout))
    assert ([each.model for each in survey.findings], done.returncode) == (["gpt2"], 0)
    assert "vocabulary" in survey.unchecked["phi3small"]
    assert "| gpt2 | KV | right | right |" in table.read_text()


@pytest.mark.slow
def test_an_own_model_with_a_fault_is_told_from_rounding(testbed, tmp_path):
    with testbed().unpatched() as lab:
        own = tmp_path / "my <model>"
        own.symlink_to(tiny_architecture(lab, "olmo_hybrid-4bit").path)
    done = run(FIXSERVE, "compat", "--model", own, "--json")
    (finding,) = findings.from_json(json.loads(done.stdout))[0].findings
    assert (finding.bare.verdict, finding.patched.faults, done.returncode) == ("wrong", [], 0)
    assert finding.rounding > findings.EXACT


@pytest.mark.slow
def test_a_trained_gguf_only_rounds():
    done = run(FIXSERVE, "compat", "--model", smollm_gguf())
    assert done.returncode == 0, done.stdout
    assert "With a fault: 0 bare, and 0 under fixserve" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (("--model", "nowhere"), "Give a GGUF file"),
        (("--model", ROOT / "README.md"), "Give a GGUF file"),
        (("--model", ROOT / "docs"), "Give a GGUF file"),
        (("llama",), "Add --architectures"),
        (("--architectures", "--fix", "safe-trim"), "go without"),
        (("--architectures", "--server", "llama-cpp", "hybird"), "hybrid"),
    ],
)
def test_bad_input_names_the_remedy(arguments, remedy):
    done = run(FIXSERVE, "compat", *arguments)
    assert (done.returncode != 0, remedy in done.stderr) == (True, True), done.stderr


def step(token, **logprobs):
    return {"token": token, "logprobs": logprobs}


def test_the_gap_ends_at_the_first_other_token_and_forgives_a_tie():
    cold = [step("a", a=-1.0, b=-1.0001), step("a", a=-0.1, b=-5.0)]
    assert gap([step("b", a=-1.0001, b=-1.0), step("c", c=-9.0)], cold) < findings.EXACT
    assert gap([cold[0], step("a", a=-0.1, b=-4.5)], cold) == 0.5
    assert gap([cold[0], step("c", c=-0.1)], cold) == 4.9
    assert gap([], cold) == gap([step("a", a=math.nan)], cold) == math.inf


def test_a_fault_between_two_runs_does_not_pass_for_rounding():
    assert rounding([([step("a", a=-1.0)], [step("a", a=-9.0)])], 0.1, 0.5) == 0.5


@pytest.mark.parametrize(
    ("between_cold_runs", "found", "verdict"),
    [(0.63, 1.05, "rounding"), (0.2, 1.05, "wrong"), (5.0, 2.1, "wrong")],
)
def test_a_quantised_gguf_may_round_as_much_as_its_cold_runs_show(
    between_cold_runs, found, verdict
):
    cold = [[step("a", a=-1.0)]]
    in_small_steps = [[step("a", a=-1.0 - between_cold_runs)]]
    runs = with_rounding(Model("own", "", is_own=True), cold, lambda count: in_small_steps)
    assert findings.judge(found, runs.rounding) == verdict


def test_harm_is_a_problem_and_a_saved_report_reads_back():
    right, wrong = (Outcome([Scene("edit", *seen)]) for seen in (("right", 0.0), ("wrong", 0.2)))
    survey = Survey("mlx-lm", "1", [Finding("a|b", "KV", 0.0, right, wrong)], {})
    assert survey.problems == ["a|b on mlx-lm 1: edit: gap 0.2 (worse than bare)"]
    assert findings.from_json(json.loads(json.dumps(findings.as_json([survey])))) == [survey]
    assert "| a\\|b | KV | right | wrong in 1 of 1, gap 0.2 |" in tables.as_markdown([survey])
    assert Survey("mlx-lm", "1", [], {"a": "why"}).problems


def test_every_layout_in_the_docs_is_tested():
    newest = (ROOT / docs.ARCHITECTURES).read_text().split("### mlx-lm ")[1].split("| not check")[0]
    layouts = {line.split(" | ")[1] for line in newest.splitlines() if line.startswith("| ")}
    assert layouts - {"state", "---"} == {layout for _, layout, _, _ in LAYOUTS}
