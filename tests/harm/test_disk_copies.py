"""A state that waits for the disk shares the memory of mlx-vlm's own prompt cache."""

import json

import pytest
from write_queue_probes import measure_write_queue

from fixserve_compat.storage.restarts import chat
from fixserve_compat.storage.serving import let_it_write, model_of, serve
from fixserve_compat.workloads.requests import require, same_answer

# The server keeps a dense model's prompt in one piece from 50,000 tokens on, unless told otherwise.
WHOLE_STATES = {"APC_LAYER_MAJOR_MEMORY_MIN_TOKENS": "16"}


@pytest.mark.parametrize(
    ("kind", "version"),
    [
        ("hybrid", "0.8.6"),
        pytest.param("dense", "0.8.6", marks=pytest.mark.full),
        pytest.param("hybrid", "0.6.17", marks=pytest.mark.slow),
    ],
)
def test_a_turn_copies_no_whole_state_for_the_disk(labs, kind, version):
    lab = labs("mlx-vlm", version)
    measurements = lab.directory / "write-queue.jsonl"
    prepare = (measure_write_queue, str(measurements))
    with serve(lab, model_of(lab, kind), variables=WHOLE_STATES, prepare=prepare) as served:
        for turns in (1, 2):
            require(served.ask(chat(turns), max_tokens=4))
    cold, warm = map(json.loads, measurements.read_text().splitlines())
    assert cold["freed"] < cold["queued"] / 100
    assert warm["freed"] < warm["queued"] / 100


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hybrid", "dense"])
def test_a_chat_goes_on_from_a_whole_state_after_a_kill(labs, kind):
    lab = labs("mlx-vlm")
    with serve(lab, model_of(lab, kind), variables=WHOLE_STATES) as served:
        cold = served.turn(chat(2))
        let_it_write(lab)
    with serve(lab, model_of(lab, kind), variables=WHOLE_STATES) as served:
        restored = served.turn(chat(2))
    check = same_answer("", restored.reply, require(cold.reply))
    assert check.holds, check.observed
    assert restored.computed < 64 < cold.computed
