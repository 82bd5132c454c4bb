"""Short ways to give single parameters of a test a tier.

A test's tier is set by the marks in its own file, and nowhere else. With no mark it is quick, and
`make test` runs it. `full` adds it only to `make test-full`, and `slow` only to `make test-slow`.
`slow` wins where a test has both.
"""

import pytest

# The quick tier installs only these. Two are the newest of theirs, and two need no compiler.
QUICK_RELEASES = {"0.32.2", "0.8.6", "0.3.16", "9222"}
# The newest release of each of these servers has to be compiled.
COMPILED_SERVERS = ("llama-cpp", "llama-server")


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def tiered(values, *, full=(), slow=()):
    """Return `values` as parameters, with those that `full` and `slow` name in these tiers."""
    if unknown := {*full, *slow} - set(values):
        raise ValueError(f"These have a tier, but match no test: {sorted(unknown)}")
    parameters = []
    for value in values:
        if value in slow:
            parameters.append(pytest.param(value, marks=pytest.mark.slow))
        elif value in full:
            parameters.append(pytest.param(value, marks=pytest.mark.full))
        else:
            parameters.append(value)
    return parameters


def releases(versions):
    """Return `versions` as parameters, with those that the quick tier lacks in the full one."""
    return tiered(versions, full=set(versions) - QUICK_RELEASES)
