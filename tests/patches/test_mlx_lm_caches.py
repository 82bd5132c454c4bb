"""What mlx-lm's caches hold: pending operations, other arrays' memory, and quantised rows."""

import cache_probes
import pytest
from support import MLX_LM_RELEASES
from tiers import slow

from fixserve_compat.architectures.answers import gap
from fixserve_compat.architectures.judging import notes_of
from fixserve_compat.architectures.scenes import play
from fixserve_compat.mlx_lm import architectures
from fixserve_compat.mlx_lm.architectures import VARIABLES, tiny_architecture
from fixserve_compat.mlx_lm.inside import graphs

pytestmark = pytest.mark.full


@pytest.mark.parametrize(
    "version", [*map(slow, MLX_LM_RELEASES[:-1]), MLX_LM_RELEASES[-1], slow("0.31.2")]
)
@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("lfm2", "batch"),
        pytest.param("baichuan_m1", "single", marks=pytest.mark.slow),
        pytest.param("jamba", "draft", marks=pytest.mark.slow),
    ],
)
def test_few_nodes_are_pending_after_5000_steps(testbed, version, name, path):
    with testbed(version).patched() as lab:
        folder = tiny_architecture(lab, name).path
        count = lab.call(graphs.most_pending, folder, 5000, path, variables=VARIABLES)
    assert count <= graphs.MOST_PENDING


@pytest.mark.parametrize("name", ["jamba", "gemma3_text", "llama4", "deepseek_v41"])
def test_a_checkpoint_holds_no_more_than_its_budget_counts(testbed, name):
    with testbed().patched() as lab:
        folder = tiny_architecture(lab, name).path
        counted, held = lab.call(cache_probes.checkpoint_bytes, folder, variables=VARIABLES)
    assert 0 < held < counted + cache_probes.SLACK


@pytest.mark.parametrize("start", [0, 100])
def test_checkpoints_do_not_change_what_a_quantised_cache_holds(testbed, start):
    flags = ("--kv-bits", 4, "--kv-group-size", 32, "--quantized-kv-start", start)
    flags += ("--prefill-step-size", 64) * bool(start)
    played = []
    for lab in (testbed().unpatched(), testbed().patched()):
        with lab, architectures.serve(lab, tiny_architecture(lab, "qwen3_5"), *flags) as client:
            played.append(play(client, batches=False))
            assert notes_of(client.server) == []
    for bare, patched in zip(*played, strict=True):
        steps = (architectures.steps(exchange.reply) for exchange in (patched, bare))
        assert gap(*steps) < 1e-3, bare.scene
    resumed = {exchange.scene: exchange.reply.cached_tokens for exchange in played[1]}
    assert resumed["single: next turn, reply rewritten"] > 150


def test_the_status_says_which_layers_stay_unquantised(testbed):
    flags = ("--kv-bits", 8, "--kv-group-size", 32, "--quantized-kv-start", 0)
    with testbed().patched() as lab:
        draft = ("--draft-model", tiny_architecture(lab, "gemma3_text").path)
        with architectures.serve(lab, tiny_architecture(lab, "gemma4"), *flags, *draft) as client:
            assert all(exchange.reply.ok for exchange in play(client, batches=False))
            (note,) = notes_of(client.server)
    assert "caches stay unquantised" in note


@pytest.mark.parametrize(
    ("flaw", "said"),
    [
        ("none", ""),
        ("state outside the cache", "with no prompt cache"),
        ("padding is not masked", "a longer request shares its batch"),
    ],
)
def test_an_unknown_architecture_is_judged_by_what_it_does(testbed, flaw, said):
    """The flaws are injected into Llama's code, under the real server."""
    with testbed().patched() as lab:
        flags = ("--model", tiny_architecture(lab, "llama").path)
        with lab.serve(*flags, prepare=(cache_probes.spoil_llama, flaw)) as server:
            assert server.complete("Hi", max_tokens=2).ok
            assert [said in note for note in notes_of(server)] == [True] * bool(said)


def test_a_models_own_cache_class_is_not_trusted_to_trim(testbed):
    with testbed().unpatched() as bare, testbed().patched() as patched:
        left = [lab.call(cache_probes.left_after_own_trim) for lab in (bare, patched)]
    assert left == [[1, 1], [6, 1]]
