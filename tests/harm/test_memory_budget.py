"""A budget that holds what the bare server takes costs no cache hit, and a tighter one holds."""

import operator
from typing import NamedTuple

import pytest
from mlx_peak import read_peak, report_peak
from tiers import slow

from fixserve_compat.storage.serving import model_of, serve
from fixserve_compat.workloads.requests import require, words

# A seed takes mlx-lm's single path. mlx-vlm has one path, and with no blocks keeps whole states.
PATHS = {
    "mlx-lm-batch": ("mlx-lm", {}, {}),
    "mlx-lm-single": ("mlx-lm", {"seed": 1}, {}),
    "mlx-vlm-blocks": ("mlx-vlm", {}, {}),
    "mlx-vlm-states": ("mlx-vlm", {}, {"APC_LAYER_MAJOR_MEMORY_MIN_TOKENS": "16"}),
}
CHAT_WORDS = 300


class Session(NamedTuple):
    texts: list
    from_memory: list
    peak: int


def play(lab, path, turns, *flags, size=CHAT_WORDS, kind="wide", budget=None, disk=False):
    """Each letter of `turns` names the chat of one turn. C is a short request on the side."""
    _, fields, variables = PATHS[path]
    variables = variables | ({"FIXSERVE_MEMORY_BYTES": str(budget)} if budget else {})
    variables |= {} if disk else {"FIXSERVE_DISK_CACHE_BYTES": "0"}
    peak_file = lab.directory / "peak"
    prepare = (report_peak, str(peak_file))
    chats, texts, from_memory = {}, [], []
    with serve(lab, model_of(lab, kind), *flags, variables=variables, prepare=prepare) as served:
        for number, name in enumerate(turns):
            system = f"{name} {words(10 if name == 'C' else size, ord(name))}"
            chat = chats.setdefault(name, [{"role": "system", "content": system}])
            chat.append({"role": "user", "content": words(20, number)})
            reply = require(served.ask(chat, max_tokens=4, **fields))
            chat.append({"role": "assistant", "content": reply.text})
            texts.append(reply.text)
            is_from_disk = lab.patched and source_of_latest(served.server) == "disk"
            from_memory.append(0 if is_from_disk else reply.cached_tokens or 0)
        return Session(texts, from_memory, read_peak(peak_file))


def source_of_latest(server):
    requests = server.get("/fixserve/status").events[0]["requests"]
    return max(requests["running"] + requests["recent"], key=lambda each: each["number"])["source"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("path", "disk"),
    [
        ("mlx-lm-batch", False),
        ("mlx-vlm-blocks", True),
        slow("mlx-lm-batch", True),
        slow("mlx-vlm-blocks", False),
        *(
            slow(path, disk)
            for path in ("mlx-lm-single", "mlx-vlm-states")
            for disk in (False, True)
        ),
    ],
)
def test_a_budget_of_the_bare_peak_costs_no_hit(labs, path, disk):
    server = PATHS[path][0]
    turns = "AABBB" if path == "mlx-vlm-states" else "ABCAB"  # it keeps only two states
    bare = play(labs(server, bare=True), path, turns)
    patched = play(labs(server), path, turns, budget=bare.peak, disk=disk)
    assert bare.from_memory[-1] > CHAT_WORDS
    assert all(map(operator.ge, patched.from_memory, bare.from_memory))
    assert patched.texts == bare.texts
    assert patched.peak <= 1.10 * bare.peak


@pytest.mark.full
@pytest.mark.parametrize(
    ("path", "disk"),
    [
        ("mlx-lm-batch", True),
        slow("mlx-lm-batch", False),
        *(slow(path, disk) for path in [*PATHS][1:] for disk in (False, True)),
    ],
)
def test_under_a_tight_budget_the_newest_chat_stays_and_the_peak_holds(labs, path, disk):
    """The weights take 34 MB, a stored chat about 25 MB and a running one up to 42 MB."""
    budget = 120_000_000
    session = play(labs(PATHS[path][0]), path, "ABDDCDD", budget=budget, disk=disk)
    assert min(session.from_memory[index] for index in (3, 5, 6)) > CHAT_WORDS
    assert session.peak <= 1.10 * budget


@pytest.mark.full
def test_a_short_request_makes_no_copy_of_the_long_chat_that_it_shares_a_few_tokens_with(labs):
    """On the single path. A's cache takes 67 MB, and is read in steps that take far less."""
    flags = ("--prefill-step-size", 32)
    added = []
    for lab in (labs("mlx-lm", bare=True), labs("mlx-lm")):
        before, after = (
            play(lab, "mlx-lm-single", turns, *flags, size=900) for turns in ("A", "AC")
        )
        added.append((after.peak - before.peak, after.texts))
    (bare, right), (patched, texts) = added
    assert texts == right
    assert patched < 25_000_000 < 50_000_000 < bare
