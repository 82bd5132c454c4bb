"""mlx-vlm's cluster: a coordinator and two ranks on loopback. Each rank has the whole model."""

import pytest
from vlm_cluster import cluster

from fixserve_compat.agents import helper
from fixserve_compat.agents.scripted import model_in
from fixserve_compat.mlx_vlm.faults import let_ranks_take_llama

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ask(testbed):
    with (
        testbed(server="mlx-vlm").patched() as lab,
        cluster(lab, (let_ranks_take_llama,)) as server,
    ):
        asker = helper.Asker(server, model_in(lab, helper.helper()))
        yield lambda route, **body: asker(route, "Hi", distributed=True, **body)


def test_replies_without_a_seed_differ(ask):
    def sampled(**more):
        said = ask(helper.CHAT, temperature=500, max_tokens=8, **more)
        assert said.reply.status == 200, said
        return said.reasoning + said.text

    assert len({sampled() for _ in range(3)}) == 3
    assert len({sampled(seed=5) for _ in range(2)}) == 1


def test_a_required_call_is_made(ask):
    function = {"name": "wave", "parameters": {"type": "object", "properties": {}}}
    tools = [{"type": "function", "function": function}]
    said = ask(helper.CHAT, tools=tools, tool_choice="required", max_tokens=200)
    assert said.calls == [("wave", {})], said
