import host_probes
import pytest
from support import MLX_LM_RELEASES
from tiers import releases

from fixserve_compat.mlx_lm.models import tiny_model

every_release = pytest.mark.parametrize("version", releases(MLX_LM_RELEASES))


@every_release
def test_history_is_used_where_it_is_known_and_never_guessed(testbed, version):
    known = list(range(100, 110))
    with testbed(version).patched() as lab:
        assert lab.call(host_probes.contexts_by_origin, tiny_model(lab, "dense")) == {
            "unknown": [7],
            "copied": [*known, 7],
            "sparse": [*known, 7],
            "trimmed": [*known[:6], 7],
            "grown": [7],
            "refilled": [7],
        }
        assert lab.log().count("came without its tokens") == 1


def test_a_damaged_cache_is_recomputed_from_its_tokens(testbed):
    with testbed().patched() as lab:
        own, neighbour, right = lab.call(host_probes.insert_damaged, tiny_model(lab, "dense"), True)
    assert own == neighbour == right


@every_release
def test_a_damaged_cache_without_tokens_is_refused_before_it_harms_the_batch(testbed, version):
    with testbed(version).patched() as lab:
        own, neighbour, right = lab.call(
            host_probes.insert_damaged, tiny_model(lab, "dense"), False
        )
    assert "send the whole prompt" in own
    assert neighbour == right


@every_release
def test_no_extra_wait_for_the_device_per_token(testbed, version):
    with testbed(version).unpatched() as bare, testbed(version).patched() as fixed:
        folder = tiny_model(bare, "dense")
        counts = [lab.call(host_probes.count_reads, folder) for lab in (bare, fixed)]
    assert counts[0] == counts[1] >= 80


@every_release
def test_every_fix_finds_its_seams_and_comes_off_again(testbed, version):
    with testbed(version).patched() as lab:
        before, after, states = lab.call(host_probes.undo_everything)
    assert before > 20
    assert after == 0
    assert set(states) - {"not needed", "disabled"} == {"on"}  # some need the gateway


def test_a_host_still_recognises_its_own_samplers_and_processors(testbed):
    with testbed().patched() as lab:
        assert lab.call(host_probes.hosts_objects, tiny_model(lab, "dense")) == [True] * 3
