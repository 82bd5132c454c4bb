"""A SIMULATION: Metal fails a step halfway through the layers, in a program that uses mlx-lm."""

import metal_probes
import pytest
from support import MLX_LM_RELEASES

from fixserve_compat.mlx_lm.inside import metal
from fixserve_compat.mlx_lm.models import TINY_KINDS, tiny_model


@pytest.mark.parametrize(
    "version",
    [
        None,
        *(
            pytest.param(version, marks=pytest.mark.slow)
            for version in (MLX_LM_RELEASES[0], "0.31.1", "0.31.3")
        ),
    ],
)
def test_every_kind_of_cache_goes_back_one_step_and_no_further(testbed, version):
    with testbed(version).unpatched() as bare, testbed(version).patched() as fixed:
        scene = (metal_probes.replies_of_a_host, [tiny_model(bare, kind) for kind in TINY_KINDS])
        assert "Impacting Interactivity" in bare.attempt(*scene, metal.WATCHDOG)
        undisturbed, cured = (fixed.call(*scene, error) for error in ("", metal.WATCHDOG))
    for right, seen in zip(undisturbed, cured, strict=True):
        assert seen["failures"] > 0
        assert seen["replies"] == right["replies"]
        assert seen["computed"] == right["computed"]
