import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import run

from fixserve_compat.installs.store import cached


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FIXSERVE_CACHE_DIR", str(tmp_path))


def test_a_killed_build_is_done_again_from_nothing():
    program = (
        "import os; from fixserve_compat.installs.store import cached; "
        "cached('x', '', lambda folder: ((folder / 'half').touch(), os.kill(os.getpid(), 9)))"
    )
    assert run(sys.executable, "-c", program).returncode == -signal.SIGKILL
    folder = cached("x", "", lambda folder: (folder / "whole").touch())
    assert [name for name in os.listdir(folder) if not name.startswith(".")] == ["whole"]


def test_rivals_wait_for_one_build():
    builds = []

    def build(folder):
        builds.append(folder)
        time.sleep(0.2)
        (folder / "whole").touch()

    with ThreadPoolExecutor(4) as pool:
        seen = pool.map(lambda _: (cached("x", "", build) / "whole").exists(), range(4))
    assert list(seen) == [True] * 4
    assert len(builds) == 1


def test_a_new_recipe_or_an_unusable_folder_is_built_anew():
    builds = []
    assert cached("x", "a", builds.append) != cached("x", "b", builds.append)
    cached("x", "a", builds.append, usable=lambda folder: False)
    assert len(builds) == 3
