import json

from support import FIXSERVE, run

from fixserve_compat.bench.comparison import Comparison


def test_the_sides_take_turns_and_a_miss_is_a_miss():
    order = []
    result = Comparison("x", "tokens/s", "ratio at least", 0.95)
    result.add_pairs(3, lambda: order.append("u") or 10, lambda: order.append("p") or 9)
    assert "".join(order) == "uppuup"
    assert (result.figure, result.met) == (0.9, False)


def test_benchmarks_run_and_report_paired_samples():
    done = run(FIXSERVE, "bench", "startup-*", "throughput-tiny-1", "--pairs", "2", "--json")
    results = json.loads(done.stdout)
    assert [len(result["patched"]) for result in results] == [150, 150, 2]
    assert all(len(result["patched"]) == len(result["unpatched"]) for result in results)
    assert done.returncode == (not all(result["met"] for result in results))
