"""A state that waits for the disk shares the memory of the server's own prompt cache."""

import json

import pytest
from write_queue_probes import measure_write_queue

from fixserve_compat.storage.restarts import chat
from fixserve_compat.storage.serving import model_of, serve
from fixserve_compat.workloads.requests import require


@pytest.mark.parametrize("version", ["0.8.6", pytest.param("0.6.17", marks=pytest.mark.slow)])
def test_a_turn_of_a_hybrid_model_on_mlx_vlm_copies_nothing_for_the_disk(labs, version):
    lab = labs("mlx-vlm", version)
    measurements = lab.directory / "write-queue.jsonl"
    prepare = (measure_write_queue, str(measurements))
    with serve(lab, model_of(lab, "hybrid"), prepare=prepare) as served:
        for turns in (1, 2):
            require(served.ask(chat(turns), max_tokens=2))
    cold, warm = map(json.loads, measurements.read_text().splitlines())
    assert cold["freed"] < cold["queued"] / 100
    assert warm["freed"] < warm["queued"] / 100
