"""No reply makes a reader of calls raise, write invalid JSON, or take quadratic time or memory."""

import sys

import pytest
from support import ROOT, run

pytestmark = [pytest.mark.server, pytest.mark.full]  # the templates come from an upstream's source
MEGABYTE = 2**20


@pytest.mark.parametrize(
    ("group", "size", "share"),
    [
        ("awkward_values", 10_000, 1),
        ("jumbles", 100_000, 1),
        ("repeated_marks", MEGABYTE, 0.02),
        ("repeated_prose", MEGABYTE, 0.02),
        pytest.param("awkward_values", MEGABYTE, 0.5, marks=pytest.mark.slow),
        pytest.param("repeated_marks", 2 * MEGABYTE, 0.25, marks=pytest.mark.slow),
        pytest.param("repeated_prose", MEGABYTE, 0.3, marks=pytest.mark.slow),
    ],
)
def test_hostile_replies_are_read_within_caps_on_memory_and_time(group, size, share):
    done = run(sys.executable, ROOT / "tests" / "call_fuzzing.py", group, size, share)
    assert (done.returncode, done.stdout.splitlines()[-1:]) == (0, ["done"]), done.stderr[-2000:]
