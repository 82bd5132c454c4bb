"""A simulation: the default memory budget is shown a Mac's working set and MLX's limit on Metal."""

import mac_probes
import memory_table
import pytest

from fixserve_compat.mlx_lm.real_models import MACS, MODELS, Mac
from fixserve_compat.storage.serving import model_of, serve
from fixserve_compat.workloads.requests import require, words

# From each config: the bytes of a token's full-attention rows, and of its scores for one new token.
ROW_AND_SCORE_BYTES = {
    "Qwen3.5-9B": (8 * 2 * 4 * 256 * 2, 16 * 2),
    "Qwen3.5-27B": (16 * 2 * 4 * 256 * 2, 24 * 2),
    "Qwen3.5-35B-A3B": (10 * 2 * 2 * 256 * 2, 16 * 2),
    "gemma-4-26B-A4B": (5 * 2 * 2 * 512 * 2, 16 * 2),
    "gemma-4-31B": (10 * 2 * 4 * 512 * 2, 32 * 2),
    "gpt-oss-20b": (12 * 2 * 8 * 64 * 2, 0),
    "GLM-4.7-Flash": (47 * (512 + 64) * 2, 2 * 20 * 2),
}


@pytest.fixture(scope="module")
def survey(testbed):
    with testbed().patched() as lab:
        return lab.call(mac_probes.survey)


def with_pass(row, turn, step, copies):
    """Returns the bytes of a turn. A step's activations take under 2 MB a token in these models."""
    row_bytes, score_bytes = ROW_AND_SCORE_BYTES[row["model"]]
    cache = turn["state"] + 256 * row_bytes
    attending = step * (turn["tokens"] * (score_bytes + 4) + 2e6)
    growing = turn["tokens"] * row_bytes / 5  # a copy of one layer
    return row["weights"] + copies * cache + max(attending, growing)


def test_the_real_models_on_each_simulated_mac(survey):
    """One test, so that one worker builds the models."""
    assert len(survey) > 0.8 * len(MODELS) * len(MACS)
    for row in survey:
        mac = Mac(*row["mac"])
        for turn in row["turns"]:
            where = row["model"], mac, turn
            if with_pass(row, turn, step=32, copies=1) <= mac.mlx_limit:
                assert not turn["is_refused"], where
            if row["weights"] + turn["state"] > mac.mlx_limit:
                assert turn["is_refused"], where
            if with_pass(row, turn, step=128, copies=1) <= mac.mlx_limit:
                assert turn["step"] >= 128, where
            if with_pass(row, turn, step=512, copies=2) <= mac.working_set:
                assert turn["step"] >= 512, where
                assert turn["keeps_earlier_turn"], where
                assert turn["room_afterwards"][0] >= 2 * turn["state"], where
            if not turn["is_refused"]:
                assert turn["room_afterwards"][1] >= turn["state"], where
        assert row["cached"] <= row["listed"] <= row["served"]

    for name, (row_bytes, _) in ROW_AND_SCORE_BYTES.items():
        turns = next(row["turns"] for row in survey if row["model"] == name)
        states = {turn["tokens"]: turn["state"] for turn in turns}
        assert states[20_000] - states[16_000] == 4000 * row_bytes, name

    page = memory_table.PAGE.read_text()
    assert page == memory_table.updated(page, survey), "run `python tests/memory_table.py`"


def small_mac(lab):
    """The tiny models' weights take 26 MB, so they leave little of this working set."""
    server = lab.environment.server.name.replace("-", "_")
    return {
        "prepare": (mac_probes.serve_on_mac, server, 64_000_000, 27_000_000),
        "variables": {"FIXSERVE_DISK_CACHE_BYTES": "0"},
    }


def question(size):
    return [{"role": "system", "content": words(size)}, {"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("kind", ["hybrid", pytest.param("dense", marks=pytest.mark.slow)])
@pytest.mark.parametrize("server", ["mlx-lm", "mlx-vlm"])
def test_a_chat_beyond_the_simulated_working_set_is_served_and_cached(labs, server, kind):
    lab = labs(server)
    with serve(lab, model_of(lab, kind), **small_mac(lab)) as served:
        chat = question(2400)
        require(served.ask(chat, max_tokens=1))
        for number in range(2):
            chat += [{"role": "assistant", "content": "So"}, {"role": "user", "content": "Go on"}]
            assert served.turn(chat, max_tokens=1).computed < 64
            require(served.ask([{"role": "user", "content": f"Title {number}"}], max_tokens=1))
        listed = served.server.get("/v1/models").events[0]["data"][0]["context_length"]
        assert 2000 < listed < 8000
        refusal = served.ask(question(20_000), max_tokens=1)
        assert (refusal.status, refusal.error["code"]) == (400, "context_length_exceeded")


def test_bare_mlx_vlm_with_its_cache_on_refuses_that_chat(labs):
    lab = labs("mlx-vlm", bare=True)
    with serve(lab, model_of(lab, "hybrid"), **small_mac(lab)) as served:
        assert "APC prefill memory budget" in str(served.ask(question(2400)).events)
