"""Starts mlx-vlm's cluster: a coordinator and two ranks on loopback."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from support import eventually, two_free_ports

KEY = "sesame"


@contextmanager
def cluster(lab, prepare):
    """Yield the coordinator. Each process first runs `prepare`, as for `lab.serve`."""
    folder, first = lab.directory, two_free_ports()
    (folder / "hosts.json").write_text(json.dumps([[f"127.0.0.1:{first + n}"] for n in (0, 1)]))

    def start(*flags, **variables):
        usual = ("--host", "127.0.0.1", "--api-key", KEY, "--enable-thinking")
        variables["MLX_VLM_CLUSTER_STATE_DIR"] = str(folder / "cluster")
        options = {"variables": variables, "ready": None, "prepare": prepare}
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
