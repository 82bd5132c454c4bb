import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import run

KERNELS = """
import mlx.core as mx
print([mx.compile(lambda x: f(x) * x + x)(mx.zeros(1)).item() for f in (mx.exp, mx.cos)])
"""


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="Metal needs no g++.")
def test_processes_may_compile_the_same_kernels_at_once(testbed, tmp_path, monkeypatch):
    python = testbed().environment.python
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda _: run(python, "-c", KERNELS), range(4)))
    assert [done.stdout.strip() or done.stderr for done in runs] == ["[0.0, 0.0]"] * 4
    assert len(list(tmp_path.glob("mlx/*/cpu/*.so*"))) == 2
