import json
from xml.etree import ElementTree

import pytest
from support import FIXSERVE, run

from fixserve_compat.bench.comparison import Comparison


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
    assert done.returncode == (not all(result["met"] for result in results))


@pytest.mark.slow
def test_computed_tokens_are_counted_on_both_sides():
    names = ("computed-tokens-llama-cpp-hybrid", "computed-tokens-llama-server-*")
    done = run(FIXSERVE, "bench", *names, "--json")
    counts = {r["name"]: (*r["unpatched"], *r["patched"]) for r in json.loads(done.stdout)}
    for server in ("llama-cpp", "llama-server"):
        assert 7500 < min(counts[f"computed-tokens-{server}-hybrid cold"]) < 8500
    unpatched, patched = counts["computed-tokens-llama-cpp-hybrid edit"]
    assert (unpatched > 7000, patched < 100, done.returncode) == (True, True, 0)


@pytest.mark.slow
def test_the_chart_shows_what_was_measured(tmp_path):
    chart, names = tmp_path / "chart.svg", ("first-token-llama-cpp-hybrid", "launch-llama-server")
    done = run(FIXSERVE, "bench", *names, "--pairs", 2, "--json", "--svg", chart)
    results = {result["name"]: result for result in json.loads(done.stdout)}
    texts = [node.text for node in ElementTree.parse(chart).iter()]
    assert f"{results[f'{names[0]} edit']['unpatched'][0]:,.0f} ms" in texts
    assert results["launch-llama-server memory"]["target"] is None


def test_a_chart_of_nothing_is_refused_before_the_run(tmp_path):
    done = run(FIXSERVE, "bench", "startup-run", "--svg", tmp_path / "chart.svg")
    assert (done.returncode, "first-token-mlx-lm-hybrid" in done.stderr) == (2, True)
