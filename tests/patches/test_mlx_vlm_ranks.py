"""mlx-vlm's cluster: a coordinator and two ranks on loopback. Each rank has the whole model."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from support import eventually, two_free_ports

from fixserve_compat.agents import helper
from fixserve_compat.agents.scripted import model_in
from fixserve_compat.mlx_vlm.faults import let_ranks_take_llama

pytestmark = pytest.mark.slow

KEY = "sesame"


@contextmanager
def cluster(lab):
    folder, first = lab.directory, two_free_ports()
    (folder / "hosts.json").write_text(json.dumps([[f"127.0.0.1:{first + n}"] for n in (0, 1)]))

    def start(*flags, **variables):
        usual = ("--host", "127.0.0.1", "--api-key", KEY, "--enable-thinking")
        variables["MLX_VLM_CLUSTER_STATE_DIR"] = str(folder / "cluster")
        options = {"variables": variables, "ready": None, "prepare": (let_ranks_take_llama,)}
        return stack.enter_context(lab.serve(*usual, *flags, **options))

    def start_rank(rank):
        flags = ("--distributed-worker", "--distributed-backend", "ring")
        flags += ("--distributed-model-dir", folder / "staged")
        return start(*flags, MLX_RANK=str(rank), MLX_HOSTFILE=str(folder / "hosts.json"))

    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        # Neither listens before the other has joined.
        starting = pool.submit(start_rank, 0)
        eventually((folder / "process-0.log").exists)
        ranks = [start_rank(1), starting.result()]
        config = {
            "workers": [{"url": rank.url, "api_key": KEY} for rank in ranks],
            "model_dir": str(folder / "staged"),
            "shared_lock": str(folder / "lock"),
            "python": lab.environment.python,
        }
        (folder / "cluster.json").write_text(json.dumps(config))
        server = start("--distributed-config", folder / "cluster.json")
        server.headers["Authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture(scope="module")
def ask(testbed):
    with testbed(server="mlx-vlm").patched() as lab, cluster(lab) as server:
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
