"""When states are written, and how much an hour. Real sizes are simulated, with no server."""

import random
import threading
import weakref
from itertools import pairwise
from types import SimpleNamespace

import pytest

from fixserve_patches.shared.checkpoints.tokens import pack
from fixserve_patches.shared.disk import cache_files as cache_files
from fixserve_patches.shared.disk import restoring, saving, states
from fixserve_patches.shared.disk import write_queue as write_queue
from fixserve_patches.shared.disk.allowance import HOUR, WriteAllowance
from fixserve_patches.shared.disk.folder import Folder
from fixserve_patches.shared.disk.pauses import Pauses
from fixserve_patches.shared.disk.process import DiskState
from fixserve_patches.shared.disk.states import Checkpoint, Snapshot

MB, GB = 10**6, 10**9
BUDGET = 10 * GB
# The bytes of a token's rows and of a checkpoint.
MODELS = {"Qwen3.5-27B": (2**16, 150 * MB), "gemma-4-31B": (80 * 2**10, 840 * MB)}


class Disk:
    """A real write queue and folder on a simulated clock. Each save counts as its planned size."""

    def __init__(self, monkeypatch):
        self.now = 1000.0
        self.writes = []
        self.allowance = WriteAllowance(lambda: self.now)
        self.write_queue = write_queue.WriteQueue()
        self.cache_files = cache_files.CacheFiles(
            Folder(BUDGET), "0" * 32, "toy.disk-cache", {}, self.allowance
        )
        self.cache_files.read_cost.seconds_per_token = 1 / 200
        monkeypatch.setattr(write_queue, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(write_queue, "steps_for", self._steps_for)
        monkeypatch.setattr(self.cache_files.read_cost.writing, "note", lambda *_: None)
        monkeypatch.setattr(saving, "_LARGEST_FILE", 2**28)  # fewer files make it quicker

    def _steps_for(self, snapshot, plan):
        if plan.files:
            self.writes.append((self.now, plan.nbytes))
            self.allowance.spend(plan.nbytes)
        return saving.steps_for(snapshot, plan)

    def add(self, count, row_bytes=2**16, checkpoints=(), checkpoint_bytes=0, chat=0):
        saved = dict.fromkeys(checkpoints, Checkpoint(checkpoint_bytes, lambda: [b"state"]))
        tokens = pack([chat] * count)
        snapshot = Snapshot(
            self.cache_files, tokens, count, lambda *_: [b"rows"], count * row_bytes
        )
        snapshot.checkpoints = saved
        self.write_queue.add(snapshot)
        return snapshot

    def idle(self, seconds):
        self.now += seconds
        self.write_queue.tick(is_busy=False, is_wanted=lambda: False)

    def reach(self, count, chat=0):
        return states.reach(self.cache_files, pack([chat] * count))


@pytest.fixture
def disk(monkeypatch, tmp_path):
    monkeypatch.setenv("FIXSERVE_CACHE_DIR", str(tmp_path))
    return Disk(monkeypatch)


def most_in_an_hour(writes):
    return max(sum(size for at, size in writes if end - HOUR < at <= end) for end, _ in writes)


@pytest.mark.parametrize("model", MODELS)
def test_hours_of_a_hybrid_chat_keep_to_the_allowance_and_stay_nearly_saved(disk, model):
    row_bytes, checkpoint_bytes = MODELS[model]
    chance, count, began = random.Random(0), 12_800, disk.now
    places = [count]
    while disk.now < began + 2 * HOUR:
        count += chance.randrange(40, 240)
        places = [places[0], *places[1:][-2:], count - 20, count]
        disk.add(count, row_bytes, places, checkpoint_bytes)
        disk.idle(chance.uniform(5, 30))
    assert count > 60_000
    assert BUDGET / 2 < most_in_an_hour(disk.writes) <= BUDGET
    longest_gap = max(later - earlier for (earlier, _), (later, _) in pairwise(disk.writes))
    assert longest_gap < (10 if model == "Qwen3.5-27B" else 40) * 60

    # An exit saves the last turn, although nothing is left of the allowance.
    disk.allowance.spend(BUDGET)
    count += 100
    disk.add(count, row_bytes, [places[0], count], checkpoint_bytes)
    disk.write_queue.flush()
    assert disk.reach(count) == count
    assert count in states.checkpoint_files(disk.cache_files, pack([0] * count))


@pytest.mark.parametrize("model", MODELS)
def test_hours_of_whole_slots_keep_to_the_allowance_and_seldom_meet_a_request(model):
    """A turn comes every 5 to 30 s, and one pause in fifty is a break of 5 to 20 minutes."""
    row_bytes, checkpoint_bytes = MODELS[model]
    clock, chance = SimpleNamespace(now=0.0), random.Random(0)
    allowance, pauses = WriteAllowance(lambda: clock.now), Pauses(lambda: clock.now)
    writes, waited = [], 0
    for count in range(12_800, 100_000, 80):
        with pauses.request():
            clock.now += 5
        size = count * row_bytes + checkpoint_bytes
        pause = chance.uniform(5, 30) if chance.random() > 0.02 else chance.uniform(300, 1200)
        start = max(pauses.idle_needed(size, size / GB), allowance.seconds_until(size, BUDGET))
        if start < pause:
            clock.now += start
            allowance.spend(size)
            writes.append((clock.now, size))
            waited += max(start + size / GB - pause, 0)
            pause -= start
        clock.now += pause
    assert len(writes) >= 8
    assert most_in_an_hour(writes) <= BUDGET
    assert waited == 0


def test_the_moment_of_a_save_goes_by_its_size_and_by_the_pauses_seen():
    clock = SimpleNamespace(now=0.0)
    pauses = Pauses(lambda: clock.now)
    assert [pauses.idle_needed(size * MB, size / 1000) for size in (5, 300, 6600)] == [2, 15, 330]
    assert pauses.idle_needed(300 * MB, 3) == 60
    for pause in (2.01, 15.1, 15.2, 16, 0):
        with pauses.request():
            assert pauses.idle_seconds == 0
        clock.now += pause
    assert 16 < pauses.idle_needed(300 * MB, 0.3) < 20
    assert pauses.idle_needed(5 * MB, 0.005) == 2


def test_a_state_waits_for_the_allowance_and_does_not_hold_up_a_smaller_one(disk):
    disk.allowance.spend(9 * GB)
    disk.add(40_000)
    disk.add(100, 2**10, chat=1)
    disk.idle(3)
    assert (disk.reach(40_000), disk.reach(100, chat=1)) == (0, 100)
    disk.idle(HOUR)
    assert (disk.reach(40_000), disk.write_queue.snapshots) == (40_000, [])


def test_a_busy_server_writes_nothing_and_an_overdue_state_takes_a_short_pause(disk):
    for chat in range(3):
        disk.add(100, chat=chat)
    disk.idle(0.1)
    disk.now += 600
    disk.write_queue.tick(is_busy=True, is_wanted=lambda: False)
    assert not disk.writes
    disk.idle(0.1)
    assert len(disk.writes) == 3


def test_a_request_stops_a_save_after_one_piece_and_the_next_pause_finishes_it(disk):
    data, made = random.Random(0).randbytes(4 * saving.PIECE_BYTES), []

    def rows(start, stop):
        for at in range(0, len(data), saving.PIECE_BYTES):
            made.append(at)
            yield memoryview(data)[at : at + saving.PIECE_BYTES]

    disk.add(100).rows = rows
    disk.write_queue.write_due(is_wanted=lambda: bool(made))
    assert (len(made), disk.reach(100)) == (1, 0)
    disk.idle(3)
    (file,) = states.row_files(disk.cache_files, pack([0] * 100))
    assert disk.cache_files.read(file.name) == data


def test_a_released_state_is_let_go_while_the_disk_still_holds_up_its_save(disk, monkeypatch):
    began, may_end = threading.Event(), threading.Event()
    append = saving.UnfinishedFile.append

    def held_up(file, piece):
        append(file, piece)
        began.set()
        may_end.wait(30)

    monkeypatch.setattr(saving.UnfinishedFile, "append", held_up)
    snapshot = weakref.ref(disk.add(100))
    writer = threading.Thread(target=disk.write_queue.write_due, args=[lambda: False])
    writer.start()
    began.wait(30)
    disk.write_queue.release([snapshot()], write=False)
    writer.join(1)
    assert snapshot() is None
    may_end.set()
    disk.write_queue.flush()
    assert not disk.cache_files.folder.files()


def test_a_release_writes_only_its_states_if_they_are_cheap_and_allowed(disk):
    other, cheap = disk.add(2000), disk.add(2000, chat=1)
    costly = disk.add(200, checkpoints=[200], checkpoint_bytes=840 * MB, chat=2)
    disk.write_queue.release([cheap, costly], write=True)
    assert [disk.reach(2000, chat) for chat in range(3)] == [0, 2000, 0]
    assert disk.write_queue.snapshots == [other]
    disk.allowance.spend(BUDGET)
    disk.write_queue.release([other], write=True)
    assert (disk.reach(2000), disk.write_queue.snapshots) == (0, [])


def test_a_large_checkpoint_just_behind_another_gets_no_file(disk):
    places = [12_800, 20_000, 20_400, 20_420]
    disk.add(20_420, checkpoints=places, checkpoint_bytes=150 * MB)
    disk.idle(3)
    assert sorted(states.checkpoint_files(disk.cache_files, pack([0] * 20_420))) == places[:3]


@pytest.mark.parametrize(
    ("size", "places", "written"),
    [
        (150 * MB, [800, 5_000, 5_020, 5_040, 9_000, 10_000], [800, 5_000, 9_000, 10_000]),
        (MB, [800, 5_000, 5_004, 5_020, 9_000, 9_004], [800, 5_000, 5_020, 9_000]),
    ],
)
def test_of_checkpoints_that_lie_together_only_the_first_gets_a_file(disk, size, places, written):
    disk.add(places[-1], checkpoints=places, checkpoint_bytes=size)
    disk.idle(3)
    assert sorted(states.checkpoint_files(disk.cache_files, pack([0] * places[-1]))) == written


def rows_from(disk, first_row, count):
    """Queue a state that has only its rows from `first_row` on. Each row is its position."""

    def rows(start, stop):
        assert start >= first_row
        return [bytes(range(start, stop))]

    tokens = pack([0] * count)
    snapshot = Snapshot(disk.cache_files, tokens, count, rows, count - first_row)
    snapshot.first_row = first_row
    disk.write_queue.add(snapshot)


def restored_rows(disk, monkeypatch, **options):
    def load(state):
        return b"".join(rows.encoded[rows.first : rows.last] for rows in state.rows)

    monkeypatch.setattr(restoring, "DISK", DiskState(write_queue=disk.write_queue))
    prompt = pack([0] * 250)
    found = restoring.restore_furthest(
        disk.cache_files, prompt, 0, load, with_checkpoint=False, **options
    )
    return found[0] if found else b""


def test_a_queued_state_goes_on_from_the_rows_on_disk_for_as_long_as_they_last(disk, monkeypatch):
    rows_from(disk, 0, 100)
    disk.write_queue.flush()
    rows_from(disk, 100, 200)
    assert restored_rows(disk, monkeypatch) == bytes(range(200))
    disk.cache_files.folder.clear()
    assert restored_rows(disk, monkeypatch) == b""
    disk.write_queue.flush()
    assert not disk.cache_files.names()


@pytest.mark.parametrize(("free", "restored"), [(299, 0), (300, 100), (400, 200)])
def test_a_restore_goes_only_as_far_as_memory_has_room(disk, monkeypatch, free, restored):
    """A state takes its own size, and twice that of a file."""
    for first_row in (0, 100):
        rows_from(disk, first_row, first_row + 100)
        disk.write_queue.flush()
    assert restored_rows(disk, monkeypatch, free_bytes=lambda: free) == bytes(range(restored))
