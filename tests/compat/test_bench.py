import json
from unittest.mock import Mock
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from support import FIXSERVE, run

from fixserve import FixserveError
from fixserve_cli.bench import bench as bench_command
from fixserve_cli.context import Invocation
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.bench.suite import ON_REQUEST, benchmarks


def test_the_sides_take_turns_and_a_miss_is_a_miss():
    order = []
    result = Comparison("x", "tokens/s", "ratio at least", 0.95)
    result.add_pairs(3, lambda: order.append("u") or 10, lambda: order.append("p") or 9)
    assert "".join(order) == "uppuup"
    assert (result.figure, result.met) == (0.9, False)


@pytest.mark.full
def test_benchmarks_run_and_report_paired_samples():
    done = run(FIXSERVE, "bench", "startup-*", "throughput-tiny-1", "--pairs", "2", "--json")
    results = json.loads(done.stdout)
    assert [len(result["patched"]) for result in results] == [150, 150, 2]
    assert all(len(result["patched"]) == len(result["unpatched"]) for result in results)
    assert min(sample for result in results for sample in result["patched"]) > 0


@pytest.fixture
def bench_of_known_results(monkeypatch):
    """Return a function that runs the command on benchmarks whose samples are given."""

    def keeping(share, name):
        return lambda pairs: [Comparison(name, "tokens/s", "ratio at least", 0.95, [1], [share])]

    shares = {"fast": 1.0, "slow": 0.9, ON_REQUEST[0]: 1.0}
    suite = {name: keeping(share, name) for name, share in shares.items()}
    monkeypatch.setattr("fixserve_cli.bench.benchmarks", lambda registry: suite)

    def bench(*patterns):
        done = CliRunner().invoke(
            bench_command,
            [*patterns, "--json"],
            obj=Mock(spec=Invocation, registry=None),
            catch_exceptions=False,
        )
        return done.exit_code, {each["name"]: each["met"] for each in json.loads(done.stdout)}

    return bench


def test_the_exit_status_is_1_only_if_a_target_is_missed(bench_of_known_results):
    assert bench_of_known_results("fast") == (0, {"fast": True})
    assert bench_of_known_results("fast", "slow") == (1, {"fast": True, "slow": False})


def test_a_benchmark_that_fails_is_named_and_the_others_keep_their_results(monkeypatch):
    def broken(pairs):
        raise TimeoutError("no answer")

    result = Comparison("sound", "tokens/s", "ratio at least", 0.95, [1], [1])
    suite = {"broken": broken, "sound": lambda pairs: [result]}
    monkeypatch.setattr("fixserve_cli.bench.benchmarks", lambda registry: suite)
    done = CliRunner().invoke(bench_command, ["--json"], obj=Mock(spec=Invocation, registry=None))
    assert [each["name"] for each in json.loads(done.stdout)] == ["sound"]
    assert isinstance(done.exception, FixserveError)
    assert str(done.exception) == "broken could not run: TimeoutError: no answer"


def test_a_large_download_has_to_be_asked_for(bench_of_known_results, registry):
    assert list(bench_of_known_results()[1]) == ["fast", "slow"]
    assert list(bench_of_known_results("*smollm3")[1]) == [ON_REQUEST[0]]
    assert {name for name in benchmarks(registry) if "smollm3" in name} == set(ON_REQUEST)


@pytest.mark.slow
def test_computed_tokens_are_counted_on_both_sides():
    names = ("computed-tokens-llama-cpp-hybrid", "computed-tokens-llama-server-*")
    done = run(FIXSERVE, "bench", *names, "--json")
    counts = {r["name"]: (*r["unpatched"], *r["patched"]) for r in json.loads(done.stdout)}
    for server in ("llama-cpp", "llama-server"):
        assert 7500 < min(counts[f"computed-tokens-{server}-hybrid cold"]) < 8500
    unpatched, patched = counts["computed-tokens-llama-cpp-hybrid edit"]
    assert unpatched > 7000
    assert patched < 100
    assert done.returncode == 0


@pytest.mark.slow
def test_the_chart_shows_what_was_measured(tmp_path):
    chart = tmp_path / "chart.svg"
    names = ("first-token-llama-cpp-hybrid", "launch-llama-server")
    done = run(FIXSERVE, "bench", *names, "--pairs", 2, "--json", "--svg", chart)
    results = {result["name"]: result for result in json.loads(done.stdout)}
    texts = [node.text for node in ElementTree.parse(chart).iter()]
    assert f"{results[f'{names[0]} edit']['unpatched'][0]:,.0f} ms" in texts
    assert results["launch-llama-server memory"]["target"] is None


def test_a_chart_of_nothing_is_refused_before_the_run(tmp_path):
    done = run(FIXSERVE, "bench", "startup-run", "--svg", tmp_path / "chart.svg")
    assert (done.returncode, "first-token-mlx-lm-hybrid" in done.stderr) == (2, True)
