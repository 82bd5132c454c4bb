"""A SIMULATION: Metal's real error texts, injected into the ranks of mlx-vlm's cluster on a CPU."""

from contextlib import contextmanager

import metal_probes
import pytest
from vlm_cluster import cluster

from fixserve_compat.mlx_lm.inside import metal
from fixserve_compat.mlx_lm.inside.metal import Plan
from fixserve_compat.mlx_lm.models import tiny_model
from fixserve_compat.workloads.requests import ONLY_WORDS, require, same_answer, words

pytestmark = pytest.mark.slow

NO_FAILURE = Plan("", times=0)
IN_A_PREFILL = Plan(metal.WATCHDOG, largest=256)


@contextmanager
def asking(lab, is_sharded):
    """Yield a function that takes a plan for each rank, and returns a reply and rank 0's steps."""
    folders = [lab.directory / f"rank-{rank}" for rank in (0, 1)]
    body = {"model": tiny_model(lab, "dense"), "max_tokens": 8, "distributed": True}
    body.update(temperature=0, logit_bias=ONLY_WORDS["logit_bias"], logprobs=True)

    def ask(*plans):
        for plan, folder in zip(plans, folders, strict=True):
            folder.mkdir(exist_ok=True)
            plan.write(folder)
        reply = server.chat([{"role": "user", "content": words(300)}], **body)
        return reply, metal.steps_in(folders[0])

    with cluster(lab, (metal_probes.fail_on_a_rank, is_sharded)) as server:
        yield ask


def assert_same(reply, right):
    check = same_answer("", reply, right)
    assert check.holds, check.observed


def test_the_bare_cluster_fails_the_request(testbed):
    with testbed(server="mlx-vlm").unpatched() as lab, asking(lab, is_sharded=True) as ask:
        reply, steps = ask(IN_A_PREFILL, IN_A_PREFILL)
    assert (reply.ok, steps[-1].has_failed) == (False, True)


def test_ranks_that_fail_together_go_on_together(testbed):
    with testbed(server="mlx-vlm").patched() as lab, asking(lab, is_sharded=True) as ask:
        right = require(ask(NO_FAILURE, NO_FAILURE)[0])
        prompt_tokens = right.usage["prompt_tokens"]
        in_a_reply = Plan(metal.NO_MEMORY, beyond=prompt_tokens + 3, times=2)
        for plan, failures in ((IN_A_PREFILL, 1), (in_a_reply, 2)):
            reply, steps = ask(plan, plan)
            assert_same(reply, right)
            assert sum(step.has_failed for step in steps) == failures


def test_a_prefill_step_that_fails_on_one_rank_is_undone_on_both(testbed):
    """Each rank has the whole model, as a simulated failure would skip its all-reduces."""
    with testbed(server="mlx-vlm").patched() as lab, asking(lab, is_sharded=False) as ask:
        right = require(ask(NO_FAILURE, NO_FAILURE)[0])
        reply, steps = ask(NO_FAILURE, IN_A_PREFILL)
    assert_same(reply, right)
    assert [(step.position, step.tokens > 256) for step in steps[:2]] == [(0, True), (0, False)]
