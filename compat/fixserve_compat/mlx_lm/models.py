"""The models that cases and benchmarks run on."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from fixserve_compat.harness.lab import Lab
from fixserve_compat.harness.spawner import plain_environment
from fixserve_compat.mlx_lm.inside import tiny

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_KINDS = ("dense", "sliding", "hybrid")

_DOWNLOAD = """
import sys
sys.path[:] = filter(None, sys.path)
import huggingface_hub
print(huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:]))
"""


def tiny_model(lab: Lab, kind: str) -> str:
    """Return the folder of a tiny model of this kind, which has SmolLM2's tokenizer."""
    from fixserve_compat.installs.store import cached

    def build(folder: Path) -> None:
        # mlx-vlm serves these models too, but cannot write them.
        is_vlm = lab.environment.server.name == "mlx-vlm"
        with newest_mlx_lm() if is_vlm else nullcontext(lab) as writer:
            writer.call(tiny.write_models, str(folder), download(lab, "tokenizer*.json"))

    return str(cached("tiny-mlx", Path(tiny.__file__).read_text(), build) / kind)


@contextmanager
def newest_mlx_lm() -> Iterator[Lab]:
    """Yield an unpatched lab of the newest release of mlx-lm, and install that if need be."""
    from fixserve.host.registry import Registry
    from fixserve_compat.harness.testbed import Testbed
    from fixserve_compat.installs import environments
    from fixserve_compat.matrix.plan import upstreams_of

    registry = Registry.installed()
    releases = [release for release in upstreams_of(registry) if release.server == "mlx-lm"]
    environment = environments.build(registry.servers["mlx-lm"], releases[-1])
    with Testbed(environment, registry) as testbed, testbed.unpatched() as lab:
        yield lab


def smollm(lab: Lab) -> str:
    return download(lab, "*.json", "*.txt", "model*.safetensors")


def download(lab: Lab, *patterns: str, repository: str = SMOLLM) -> str:
    """Download the files of a model that match `patterns`, and return their folder."""
    from fixserve.host.interpreter import SAFE_PATH
    from fixserve_compat.installs.store import bytecode_variables

    command = [lab.environment.python, "-c", _DOWNLOAD, repository, *patterns]
    variables = plain_environment() | bytecode_variables() | SAFE_PATH
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(
            f"cannot download {repository}; check the network:\n{done.stderr[-600:]}"
        )
    return done.stdout.splitlines()[-1]
