"""Whatever happens to the files on disk costs only a recomputation. All on real servers."""

import os
import random
import shutil
import signal
import stat
import time
from functools import partial
from pathlib import Path

import disk_probes
import psutil
import pytest
from support import FIXSERVE, run

from fixserve_compat import Case
from fixserve_compat.llama_server.serving import GREEDY_WORDS, computed_so_far
from fixserve_compat.matrix.run import run_once
from fixserve_compat.storage.restarts import chat, dense_after_a_kill, hybrid_after_a_kill
from fixserve_compat.storage.serving import (
    cold_replies,
    disk_variables,
    files_in,
    folder_of,
    let_it_write,
    model_of,
    serve,
)
from fixserve_compat.workloads.chats import history
from fixserve_compat.workloads.killing import restarts, server_pid
from fixserve_compat.workloads.requests import require, same_answer, words

SERVERS = {"mlx-lm": "0.32.2", "mlx-vlm": "0.8.6", "llama-cpp": "0.3.16", "llama-server": "9222"}
PYTHON_SERVERS = [*SERVERS][:3]
FEW, MANY = 2, pytest.param(50, marks=pytest.mark.slow)
# Each server saves the tests' chat in at least this many files.
LEAST_FILES = {"mlx-lm": 6, "mlx-vlm": 2, "llama-cpp": 5, "llama-server": 2}
MEMORY_CAP = 4 * 2**30
pytestmark = pytest.mark.full


@pytest.fixture
def lab(labs, name):
    return labs(name, SERVERS[name])


@pytest.mark.parametrize("name", SERVERS)
def test_a_chat_goes_on_after_a_kill_only_with_the_disk_cache(testbed, name):
    """Bare, some servers reuse nothing of a hybrid model's prompt even when they are warm."""
    run = dense_after_a_kill if name == "mlx-vlm" else hybrid_after_a_kill
    case, bed = Case(f"{name}.disk-cache", run), testbed(SERVERS[name], name)
    without = run_once(case, bed.patched(without=case.fix), to_first_fault=True)
    patched = run_once(case, bed.patched())
    assert (without.faulty, patched.faulty, patched.error) == (True, False, None), patched


def cap_memory(served):
    if hasattr(psutil, "RLIMIT_DATA"):
        psutil.Process(server_pid(served.server)).rlimit(psutil.RLIMIT_DATA, (MEMORY_CAP,) * 2)


def assert_right(served, messages, right):
    turn = served.turn(messages)
    assert (check := same_answer("", turn.reply, right)).holds, check.observed
    assert restarts(served.server) == 0
    return turn.computed


def end(served):
    """By SIGTERM, which has it write at once."""
    os.kill(served.server.process.pid, signal.SIGTERM)
    while served.server.process.poll() is None:
        time.sleep(0.01)


def is_writing(lab):
    return "unfinished" in str(files_in(folder_of(lab)))


@pytest.mark.parametrize("kills", [FEW, MANY])
@pytest.mark.parametrize("name", SERVERS)
def test_kills_during_writes(lab, name, kills):
    """An injected stall keeps the write from ending before a busy machine has sent the kill."""
    model, chance = model_of(lab, "hybrid"), random.Random(0)
    (right,), landed = cold_replies(lab, model, [chat(7)]), 0
    options = disk_probes.injected(lab, disk_probes.stall_a_write)
    for _ in range(6 * kills):
        finished = chance.randrange(LEAST_FILES[name])
        (lab.directory / "most-files").write_text(str(finished))
        with serve(lab, model, **options) as served:
            cap_memory(served)
            assert_right(served, chat(7), right)
            if landed == kills:
                return
            shutil.rmtree(folder_of(lab), ignore_errors=True)
            require(served.ask(chat(8)))
            pids = {server_pid(served.server), (process := served.server.process).pid}
            os.kill(process.pid, signal.SIGTERM)
            while process.poll() is None:
                if is_writing(lab) and len(files_in(folder_of(lab))) > finished:
                    for pid in pids:
                        os.kill(pid, signal.SIGKILL)
                    break
        landed += is_writing(lab)
    pytest.fail(f"only {landed} kills came during a write")


def damage(file, others, chance):
    data = bytearray(file.read_bytes())
    at = chance.choice([chance.randrange(64), chance.randrange(len(data)), -chance.randint(2, 99)])
    file.unlink()
    match chance.randrange(8):
        case 0 | 1:
            data[at] ^= 1 << chance.randrange(8)
        case 2:
            del data[at:]
        case 3:
            data[at : at + 1] = chance.randbytes(2)
        case 4:
            data[:64] = b"\xff" * 64
        case 5:
            data = chance.randbytes(len(data))
        case 6:
            data = chance.choice(others).read_bytes()
        case 7:
            return chance.choice([os.mkfifo, os.mkdir, partial(os.symlink, others[0])])(file)
    return file.write_bytes(data)


@pytest.mark.parametrize("rounds", [FEW, MANY])
@pytest.mark.parametrize("name", SERVERS)
def test_damaged_files(lab, rounds):
    model, chance, folder = model_of(lab, "hybrid"), random.Random(0), folder_of(lab)
    (right,) = cold_replies(lab, model, [chat(7)])
    with serve(lab, model) as served:
        require(served.ask(chat(6)))
        end(served)
    sound = folder.rename(lab.directory / "sound")
    # Those that the next turn is restored from.
    names = sorted(files_in(sound), key=lambda name: int(name.split("-")[3]))
    needed = [name for name in names if "-rows-" in name or name in names[-2:]]
    counts = []
    for round_ in range(rounds + 1):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(sound, folder)
        for name in chance.sample(needed, chance.randint(1, len(needed))) if round_ else ():
            damage(folder / name, [sound / other for other in names if other != name], chance)
        with serve(lab, model) as served:
            cap_memory(served)
            counts.append(assert_right(served, chat(7), right))
    assert counts[0] < 110 < max(counts)


@pytest.mark.parametrize("name", SERVERS)
def test_two_servers_share_a_private_folder_that_may_vanish_and_new_weights_miss(lab):
    own = Path(model_of(lab, "dense"))
    copy = shutil.copytree if own.is_dir() else shutil.copy
    model, folder = str(copy(own, lab.directory / own.name)), folder_of(lab)
    rights = cold_replies(lab, str(own), [chat(7), chat(7, "B")])
    with serve(lab, model) as first, serve(lab, model) as second:
        require(first.ask(chat(6)))
        let_it_write(lab)
        modes = {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())}
        assert modes == {0o700, 0o600}
        assert assert_right(second, chat(7), rights[0]) < 110
        listed = run(FIXSERVE, "cache", env=disk_variables(lab) | {"COLUMNS": "300"})
        assert model in listed.stdout
        shutil.rmtree(folder.parent)
        assert_right(second, chat(7, "B"), rights[1])
        end(second)
    assert files_in(folder)
    weights = Path(model, "model.safetensors") if own.is_dir() else Path(model)
    facts, data = weights.stat(), weights.read_bytes()
    weights.write_bytes(data)
    os.utime(weights, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    with serve(lab, model) as served:
        assert assert_right(served, chat(7, "B"), rights[1]) > 600
    assert run(FIXSERVE, "cache", "clear", env=disk_variables(lab)).returncode == 0
    assert not files_in(folder)


@pytest.mark.parametrize("name", ["mlx-lm"])
def test_an_injected_full_disk_costs_no_request_and_leaves_no_file(lab):
    (right,) = cold_replies(lab, model := model_of(lab, "hybrid"), [chat(7)])
    with serve(lab, model, prepare=(disk_probes.fill_the_disk,)) as served:
        require(served.ask(chat(6)))
        let_it_write(lab)
        assert_right(served, chat(7), right)
        assert "No space left" in lab.log()
    assert not files_in(folder_of(lab))


@pytest.mark.parametrize("name", ["mlx-vlm"])
def test_a_state_is_read_while_another_thread_waits_for_mlx(lab):
    assert lab.call(disk_probes.decode_beside_clear_cache, seconds=20) == [True] * 9


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "hybrid"])
@pytest.mark.parametrize("name", PYTHON_SERVERS)
def test_a_chat_of_200_turns_writes_at_most_three_times_its_final_state(lab, kind):
    """Nothing is removed within the budget, so the folder holds all that was written."""
    sizes = []
    for turns in ([200], range(1, 201)):
        shutil.rmtree(folder_of(lab), ignore_errors=True)
        options = {"context": 9000, "prepare": (disk_probes.write_after_every_turn,)}
        with serve(lab, model_of(lab, kind), **options) as served:
            for turn in turns:
                messages = [each for each in history(turn, size=5) if each["role"] != "tool"]
                require(served.ask(messages, max_tokens=4))
                time.sleep(0.25)
            end(served)
        sizes.append(sum(files_in(folder_of(lab)).values()))
    print(f"written: {sizes[1] / sizes[0]:.2f} of the final state")
    assert sizes[0] < sizes[1] <= 3 * sizes[0]


@pytest.mark.parametrize("name", ["llama-server"])
def test_a_stream_that_is_resumed_after_a_crash_starts_from_the_disk(lab):
    with serve(lab, model_of(lab, "dense")) as served:
        body = served.body(chat(7), max_tokens=300, stream=True, logprobs=False)
        right = require(served.server.post("/v1/chat/completions", body))
        let_it_write(lab)
        pid, events = server_pid(served.server), iter(range(10**6))

        def kill_once():
            if next(events) == 5:
                os.kill(pid, signal.SIGKILL)

        reply = served.server.post("/v1/chat/completions", body, kill_once)
        assert (reply.text, restarts(served.server)) == (right.text, 1)
        assert computed_so_far(served.server) < 100


@pytest.mark.parametrize("name", ["llama-server"])
def test_a_slot_is_saved_although_it_has_a_checkpoint_where_its_prompt_is_cut(lab):
    with serve(lab, model_of(lab, "hybrid")) as served:
        for size in (400, 404):
            require(served.server.complete(words(size), max_tokens=3, **GREEDY_WORDS))
        let_it_write(lab)
        assert require(served.server.complete(words(9), max_tokens=3, **GREEDY_WORDS))
        assert (restarts(served.server), len(files_in(folder_of(lab)))) == (0, 2)


@pytest.mark.parametrize("name", ["llama-server"])
def test_the_slot_routes_are_closed_unless_the_user_has_opened_them(lab):
    for flags, status in (((), 501), (("--slot-save-path", lab.directory), 200)):
        with serve(lab, model_of(lab, "dense"), *flags) as served:
            require(served.ask(chat(1)))
            for route in ("/slots/0", "/%73lots/0", "/slots/0/../0")[: 1 if flags else 3]:
                for action in ("save", "restore", "erase"):
                    reply = served.server.post(f"{route}?action={action}", {"filename": "own"})
                    assert reply.status in (status, 404 if "." in route else status)
