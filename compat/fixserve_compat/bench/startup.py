"""Measures what activation costs a Python program that imports no server."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from fixserve.host import permanent
from fixserve.host.launch import activating_environment
from fixserve.host.registry import Registry
from fixserve.host.settings import Settings
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.harness.spawner import plain_environment
from fixserve_compat.installs.environments import uv

WAYS = ("run", "enable")
_STARTS_PER_PAIR = 75
_IMPORTS_FIXSERVE = (
    "import sys; sys.exit(bool({'fixserve', 'pluggy', 'wrapt'} & sys.modules.keys()))"
)


def measure(registry: Registry, way: str, pairs: int) -> list[Comparison]:
    result = Comparison(f"startup-{way}", "ms", "difference at most", 1.0)
    plain = plain_environment()
    for name in ("FIXSERVE_DISABLE", "PYTHONDONTWRITEBYTECODE"):
        plain.pop(name, None)
    with tempfile.TemporaryDirectory() as scratch:
        bare = _empty_environment(Path(scratch, "a"))
        fixed = _empty_environment(Path(scratch, "b"))
        active = activating_environment(registry, Settings(), plain) if way == "run" else plain
        if way == "enable":
            permanent.enable(fixed, registry)
        if subprocess.run([fixed, "-c", _IMPORTS_FIXSERVE], env=active).returncode:
            raise RuntimeError("a program with no server imported fixserve, pluggy or wrapt")
        runs = (partial(_milliseconds, bare, plain), partial(_milliseconds, fixed, active))
        result.add_pairs(pairs * _STARTS_PER_PAIR, *runs)
    return [result]


def _empty_environment(folder: Path) -> str:
    uv("venv", "--no-project", "--python", sys.executable, str(folder))
    return str(folder / "bin" / "python")


def _milliseconds(python: str, environment: Mapping[str, str]) -> float:
    start = time.perf_counter()
    subprocess.run([python, "-c", "pass"], env=environment, check=True)
    return (time.perf_counter() - start) * 1000
