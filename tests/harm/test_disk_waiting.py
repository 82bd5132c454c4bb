"""No turn waits for a save, and a server keeps to its allowance. All on real servers."""

import os
import signal
import time

import disk_probes
import pytest
from disk_probes import injected

from fixserve_compat.storage.restarts import chat, with_two_models
from fixserve_compat.storage.serving import Served, files_in, folder_of, model_of, serve
from fixserve_compat.workloads.requests import require, words

SERVERS = {"mlx-lm": "0.32.2", "mlx-vlm": "0.8.6", "llama-cpp": "0.3.16", "llama-server": "9222"}
pytestmark = pytest.mark.full


@pytest.fixture
def lab(labs, name):
    return labs(name, SERVERS[name])


def finished_files(lab):
    files = files_in(folder_of(lab))
    return {name: size for name, size in files.items() if "unfinished" not in name}


def wait_until(holds, seconds=30):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def end(served):
    os.kill(served.server.process.pid, signal.SIGTERM)
    wait_until(lambda: served.server.process.poll() is not None)


@pytest.mark.parametrize("name", SERVERS)
def test_turns_complete_while_an_injected_slow_disk_holds_up_a_save(lab, name):
    """The last turn needs a state that mlx-lm and llama-cpp-python have just pushed out."""
    hold = lab.directory / "hold"
    hold.touch()
    flags = ("--prompt-cache-size", 1) if name == "mlx-lm" else ()
    options = injected(lab, disk_probes.hold_up_saves)
    with serve(lab, model_of(lab, "dense"), *flags, seconds=40, **options) as served:
        require(served.ask(chat(1)))
        wait_until((lab.directory / "held").exists)
        require(served.ask(chat(2)))
        require(served.ask(chat(1, "B")))
        turn = served.turn(chat(3))
        require(turn.reply)
        assert turn.computed < 150
        assert not finished_files(lab)
        hold.unlink()
        wait_until(lambda: finished_files(lab))


@pytest.mark.parametrize(
    "name", ["mlx-lm", pytest.param("mlx-vlm", marks=pytest.mark.slow), "llama-cpp", "llama-server"]
)
def test_a_small_allowance_holds_until_the_exit(lab):
    """Each chat takes 0.3 to 0.6 MB, and the folder would make room for any number of them."""
    budget = 1_500_000
    options = injected(lab, disk_probes.write_after_every_turn)
    options["variables"]["FIXSERVE_DISK_CACHE_BYTES"] = str(budget)
    written = {}
    with serve(lab, model_of(lab, "dense"), **options) as served:
        for index, letter in enumerate("ABCDEFG"):
            require(served.ask(chat(1, letter), max_tokens=1))
            if not index:
                wait_until(lambda: finished_files(lab))
            time.sleep(0.35)
            written |= finished_files(lab)
        assert sum(written.values()) <= budget
        end(served)
    assert finished_files(lab).keys() - written.keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", SERVERS)
def test_a_change_of_model_writes_although_the_allowance_is_spent(lab, name, monkeypatch):
    budget = {"FIXSERVE_DISK_CACHE_BYTES": "1500000"}
    if name.startswith("mlx"):
        first, second = model_of(lab, "dense"), model_of(lab, "hybrid")
        started = serve(lab, first, variables=budget)
    else:
        first, second = "dense", "hybrid"
        own = {"FIXSERVE_CACHE_DIR": str(folder_of(lab).parent)} | budget
        monkeypatch.setattr("fixserve_compat.storage.restarts.disk_variables", lambda _: own)
        started = with_two_models(lab)
    with started as running:
        served = Served(lab, getattr(running, "server", running), first)
        for letter in "ABCD":
            before = finished_files(lab)
            require(served.ask(chat(1, letter), max_tokens=1))
            time.sleep(3)
        assert finished_files(lab) == before
        require(served.ask([{"role": "user", "content": "Load it."}], model=second))
        assert finished_files(lab).keys() - before.keys()


@pytest.mark.parametrize("name", ["llama-cpp"])
def test_a_request_waits_for_one_piece_of_a_copy_with_an_injected_slow_piece(lab):
    """The copy is made again after that turn, and the next copy has only the new rows."""
    events = lab.directory / "events"
    events.touch()

    def latest_copy():
        """Return the ranges of the pieces since the last decode."""
        lines = events.read_text().rpartition("decode\n")[2].splitlines()
        return [[int(word) for word in line.split()[1:]] for line in lines]

    def saved_rows():
        return max((int(name.split("-")[3]) for name in finished_files(lab)), default=0)

    def ask_and_wait_for_the_save(served, messages):
        usage = require(served.ask(messages, max_tokens=1)).usage
        wait_until(lambda: saved_rows() == usage["prompt_tokens"])
        return latest_copy()

    options = injected(lab, disk_probes.hold_the_first_piece_until_a_request)
    with serve(lab, model_of(lab, "dense"), **options) as served:
        require(served.ask(chat(1), max_tokens=1))
        wait_until(latest_copy)
        second = ask_and_wait_for_the_save(served, chat(2))
        third = ask_and_wait_for_the_save(served, chat(3))
        expected = require(served.ask(chat(4))).text
    interrupted = events.read_text().partition("piece")[2].partition("decode")[0]
    assert "piece" not in interrupted
    assert len(second) > 5
    assert (second[0][0], third[0][0]) == (0, second[-1][1])
    with serve(lab, model_of(lab, "dense")) as served:
        turn = served.turn(chat(4))
    assert turn.computed < 150
    assert turn.reply.text == expected


@pytest.mark.parametrize("name", ["llama-cpp"])
def test_a_context_is_not_copied_with_an_injected_lack_of_room(lab):
    options = injected(lab, disk_probes.leave_no_room)
    options["variables"] |= lab.without("llama-cpp.memory-budget")
    copied = lab.directory / "copied"
    with serve(lab, model_of(lab, "dense"), **options) as served:
        for letter in "AB":
            require(served.ask(chat(2, letter)))
        wait_until(lambda: copied.exists() or "no room for a copy" in lab.log())
        end(served)
    assert not copied.exists()


@pytest.mark.parametrize("name", ["llama-cpp"])
def test_a_state_is_restored_only_as_far_as_the_memory_budget_has_room(lab):
    """The state takes 13 MB. The first budget holds little more than the weights and context."""
    messages = [{"role": "user", "content": words(170)}]

    def cached_tokens(variables):
        with serve(lab, model_of(lab, "wide"), context=768, variables=variables) as served:
            reply = require(served.ask(messages, max_tokens=1))
            end(served)
        return reply.cached_tokens

    cached_tokens({})
    assert cached_tokens({"FIXSERVE_MEMORY_BYTES": "100MB"}) < 100
    assert cached_tokens({"FIXSERVE_MEMORY_BYTES": "200MB"}) > 170


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama-cpp", "llama-server"])
def test_a_save_that_cannot_be_interrupted_waits_for_a_pause_that_fits_its_size(lab, name):
    """The state takes 160 MB, which asks for 8 s."""
    options = injected(lab, disk_probes.copy_only_whole_contexts) if name == "llama-cpp" else {}
    with serve(lab, model_of(lab, "wide"), **options) as served:
        require(served.ask([{"role": "user", "content": words(2400)}], max_tokens=1))
        time.sleep(4)
        assert not files_in(folder_of(lab))
        wait_until(lambda: sum(finished_files(lab).values()) > 150e6, seconds=60)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama-server"])
def test_a_large_slot_is_saved_before_the_server_goes_to_sleep(lab):
    messages = [{"role": "user", "content": words(2400)}]
    with serve(lab, model_of(lab, "wide"), "--sleep-idle-seconds", 5) as served:
        require(served.ask(messages, max_tokens=1))
        wait_until(lambda: sum(finished_files(lab).values()) > 150e6)
