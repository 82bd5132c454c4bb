import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import MLX_LM_RELEASES
from tiers import releases

from fixserve_compat.mlx_lm.inside import cache_rows
from fixserve_compat.mlx_lm.inside.script import play
from fixserve_compat.mlx_lm.models import TINY_KINDS, tiny_model

ROWS = st.fixed_dictionaries(
    {
        # Around the sliding model's window of 64, and down to a remainder of one token.
        "length": st.sampled_from([1, 2, 3, 9, 17, 40, 63, 64, 65, 90]),
        "count": st.sampled_from([1, 2, 5, 12, 30]),
        "window": st.sampled_from([0, 0, 3, 500]),
        "sampler": st.sampled_from(["default", "greedy", "random", "least likely"]),
        "continues": st.none() | st.integers(0, 9),
        "gives_tokens": st.booleans(),
    }
)
BETWEEN = st.one_of(
    st.tuples(st.just("step"), st.integers(1, 6)),
    st.tuples(st.just("cancel"), st.integers(0, 9)),
    st.tuples(st.just("finish"), st.none()),
)
SCRIPTS = st.lists(st.tuples(ROWS, st.lists(BETWEEN, max_size=2)), min_size=3, max_size=8).map(
    lambda turns: [action for row, after in turns for action in (("insert", row), *after)]
)
OPTIONS = st.fixed_dictionaries(
    {
        "prefill_step_size": st.sampled_from([8, 16, 2048]),
        "prefill_batch_size": st.sampled_from([1, 2, 8]),
        "completion_batch_size": st.sampled_from([3, 32]),
    }
)


@pytest.mark.full
@pytest.mark.parametrize("kind", TINY_KINDS)
@pytest.mark.parametrize("version", MLX_LM_RELEASES)
@settings(max_examples=10)
@given(options=OPTIONS, script=SCRIPTS)
def test_each_sequence_gets_the_tokens_of_a_cold_run_alone(testbed, version, kind, options, script):
    with testbed(version).patched() as lab:
        for tokens, cold_and_alone in lab.call(play, tiny_model(lab, kind), options, script):
            assert tokens == cold_and_alone


def test_that_property_fails_unpatched(testbed):
    row = {"length": 9, "count": 5, "window": 500, "sampler": "greedy", "gives_tokens": False}
    script = [
        ("insert", row | {"continues": None, "length": 90}),
        ("finish", None),
        ("insert", row | {"continues": 0, "count": 30}),
    ]
    with testbed().unpatched() as lab:
        first, continued = lab.call(play, tiny_model(lab, "dense"), {}, script)
    assert first[0] == first[1]
    assert continued[0] != continued[1]


@pytest.mark.parametrize("version", releases(MLX_LM_RELEASES))
def test_every_pairing_of_rows_survives_merge_extend_and_extract(testbed, version):
    kinds = ["short", "wrapped", "over-long", "emptied", "empty"]
    groups = [[kind] for kind in kinds] + [[a, b] for a in kinds for b in kinds]
    joins = [[w, left, right] for w in (True, False) for left in groups for right in [[], *groups]]
    with testbed(version).patched() as lab:
        faults = lab.call(cache_rows.all_joins, joins)
    assert [(join, fault) for join, fault in zip(joins, faults, strict=True) if fault][:5] == []
