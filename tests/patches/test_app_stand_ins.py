"""The apps' fixes, on STAND-INS that call the real mlx-lm as the apps do.

They guard the library's part. The proof is `fixserve compat --python` on the real app.
"""

import app_probes
import pytest

from fixserve_compat.mlx_lm.models import tiny_model


@pytest.fixture
def labs(testbed):
    with testbed().unpatched() as bare, testbed().patched() as fixed:
        yield bare, fixed


@pytest.mark.parametrize(
    ("tokens_back", "every", "window", "is_chosen"),
    [(4, 1, "", False), (4, 5, "", False), (60, 1, "", True), (60, 1, "100", False)],
)
def test_omlx_stand_in_penalises_the_prompt(labs, tokens_back, every, window, is_chosen):
    scene = (app_probes.chooses_a_penalised_token, tiny_model(labs[0], "dense"), tokens_back, every)
    variables = {"FIXSERVE_PENALTY_WINDOW": window}
    assert [lab.call(*scene, variables=variables) for lab in labs] == [True, is_chosen]


@pytest.mark.parametrize("fault", ["exception", "token"])
def test_engine_stand_in_fails_only_the_bad_request(labs, fault):
    scene = (app_probes.on_the_engine, "one_bad_request", tiny_model(labs[0], "dense"), fault)
    bare, fixed = (lab.attempt(*scene) for lab in labs)
    assert "killed" in bare or bare["next"] != bare["right"][-1]
    assert [*fixed["neighbours"], fixed["next"]] == fixed["right"]
    assert fixed["bad"].endswith("Error")


def test_engine_stand_in_keeps_one_copy_of_a_conversation(labs):
    scene = (app_probes.on_the_engine, "conversations", tiny_model(labs[0], "dense"), 4, 1, True)
    bare, fixed = (lab.call(*scene) for lab in labs)
    assert fixed["copies"] <= 2 < bare["copies"]
    assert (fixed["replies"], fixed["computed"]) == (bare["replies"], bare["computed"])
