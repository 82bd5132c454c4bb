"""The policy after a failure on MLX, without a server."""

import pytest

from fixserve_compat.mlx_lm.inside import metal
from fixserve_patches.mlx.failure import kind_of
from fixserve_patches.mlx.step_limits import StepLimits
from fixserve_patches.shared.checkpoints.tokens import pack
from fixserve_patches.shared.own_caches import own_caches
from fixserve_patches.shared.retry import Fault, Kind, Recovery, Retryable, RetryQueue

TEXTS = {
    Kind.WATCHDOG: [
        metal.WATCHDOG,
        metal.TIMEOUT,
        metal.HANG,
        "[METAL] Command buffer execution failed: Impacting Interactivity",
        "[METAL] Command buffer execution failed: Internal Error (0000000e:Internal Error)",
    ],
    Kind.OUT_OF_MEMORY: [metal.NO_MEMORY, metal.TOO_LARGE, metal.NO_BUFFER, metal.RESOURCE_LIMIT],
    Kind.INTERRUPTED: [metal.VICTIM],
    Kind.OTHER: [metal.IGNORED, metal.PAGE_FAULT, "[broadcast_shapes] Shapes differ", "timeout"],
}


@pytest.mark.parametrize("kind", TEXTS)
def test_an_error_is_known_by_its_text(kind):
    assert {kind_of(RuntimeError(text)) for text in TEXTS[kind]} == {kind}


def attempts(kind, step, delivered=0):
    """Each later attempt at work that always fails: its step, and whether its cache stays."""
    recovery = Recovery()
    made = []
    while recovery.goes_on_after(kind, step, delivered):
        step = recovery.step or step
        made.append((step, recovery.keeps_own_cache))
        assert (recovery.cold, recovery.was_corrupt) == (False, False)
    return made


@pytest.mark.parametrize(
    ("step", "delivered", "steps"),
    [
        (2048, 0, [512, 256, 128, 64, 32]),
        (1130, 0, [512, 256, 128, 64, 32]),
        (300, 0, [256, 128, 64, 32]),
        (100, 0, [100, 64, 32]),
        (5, 0, [5]),
        (2048, 7, [512, 256]),
    ],
)
def test_the_step_shrinks_and_the_own_cache_goes_last(step, delivered, steps):
    kept = [(each, True) for each in steps]
    assert attempts(Kind.WATCHDOG, step, delivered) == kept
    assert attempts(Kind.OUT_OF_MEMORY, step, delivered) == [*kept, (steps[-1], False)]


def test_a_victim_of_another_program_keeps_its_step():
    assert attempts(Kind.INTERRUPTED, 2048) == [(2048, True)] * 3


@pytest.mark.parametrize("kind", [Kind.WATCHDOG, Kind.OUT_OF_MEMORY, Kind.INTERRUPTED])
def test_a_reply_that_gets_further_each_time_is_never_given_up(kind):
    recovery = Recovery()
    assert all(recovery.goes_on_after(kind, recovery.step or 2048, n) for n in range(1, 20))
    assert (recovery.step or 256, recovery.keeps_own_cache) == (256, True)


@pytest.mark.parametrize("kind", [Kind.CORRUPT, Kind.OTHER])
def test_only_corrupt_output_discards(kind):
    recovery = Recovery()
    assert [recovery.goes_on_after(kind, 2048) for _ in range(2)] == [True, False]
    assert (recovery.cold, recovery.was_corrupt) == (True, kind is Kind.CORRUPT)


def batch_of(count):
    """A queue, and the requests that it runs, oldest first. Their uids count from 0."""
    queue = RetryQueue()
    for uid in range(count):
        request = Retryable()
        request.uid = uid
        queue.start(request)
    return queue, list(queue.running)


def fail(queue, kind, **known):
    return queue.after_failure(queue.running, Fault(kind, **known), usual_step=2048)


def started(queue):
    return list(iter(queue.start_next, None))


def test_suspects_run_alone_and_newest_first_while_new_requests_wait():
    queue, requests = batch_of(3)
    assert fail(queue, Kind.OTHER).retried == requests
    newcomer = Retryable()
    queue.add(newcomer)
    for request in [*reversed(requests), newcomer]:
        assert not queue.accepts_new
        assert started(queue) == [request]
        assert not request.recovery.cold  # nobody is blamed for a failure in company
        queue.remove(request)
    assert queue.accepts_new


def test_a_refusal_lets_the_others_share_a_batch_again_in_their_order():
    queue, (first, second, bad) = batch_of(3)
    fail(queue, Kind.OTHER)
    for refused in (None, bad):
        assert started(queue) == [bad]
        assert fail(queue, Kind.OTHER).refused is refused
    assert started(queue) == [first, second]
    assert queue.accepts_new


def test_corrupt_output_blames_only_its_own_sequence():
    queue, (first, bad, last) = batch_of(3)
    verdict = fail(queue, Kind.CORRUPT, uid=1)
    assert (verdict.discards_caches, bad.recovery.was_corrupt) == (True, True)
    assert started(queue) == [bad]
    queue.remove(bad)
    assert started(queue) == [first, last]


def test_a_failure_with_no_uid_does_not_name_a_request_that_has_none():
    queue, (_, not_yet_inserted) = batch_of(2)
    not_yet_inserted.uid = None
    fail(queue, Kind.CORRUPT)
    assert not not_yet_inserted.recovery.was_corrupt


def test_a_request_that_fails_beside_another_batch_gets_a_try_alone():
    queue, (other, failed) = batch_of(2)
    verdict = queue.after_failure([failed], Fault(Kind.OUT_OF_MEMORY, is_final=True), 2048)
    assert (verdict.refused, verdict.evicts_all_but) == (None, [other, failed])
    assert started(queue) == []
    queue.remove(other)
    assert queue.start_next(is_busy=True) is None
    assert started(queue) == [failed]
    assert fail(queue, Kind.OUT_OF_MEMORY, is_final=True).refused is failed


def test_a_client_that_resends_a_bad_request_cannot_starve_another():
    queue, (good,) = batch_of(1)
    for accepts_new in (True, False):
        queue.start(Retryable())
        fail(queue, Kind.OTHER)
        started(queue)
        fail(queue, Kind.OTHER, is_final=True)
        assert (started(queue), queue.accepts_new) == ([good], accepts_new)
    queue.add(Retryable())
    assert started(queue) == []


def test_a_suspect_that_leaves_the_queue_and_comes_back_still_runs_alone():
    queue, (first, second) = batch_of(2)
    fail(queue, Kind.WATCHDOG)
    for request in (first, second):
        queue.remove(request)
        queue.add(request)
    assert started(queue) == [second]


def test_the_watchdog_shrinks_the_step_and_leaves_the_caches():
    queue, _ = batch_of(1)
    verdict = fail(queue, Kind.WATCHDOG)
    assert (verdict.discards_caches, verdict.evicts_all_but) == (False, None)
    started(queue)
    assert queue.largest_step == 512


def test_a_limit_holds_only_from_where_a_step_failed():
    limits = StepLimits()
    limits.lower(65_000, 2048, 512)
    limits.lower(120_000, 512, 256)
    positions = (0, 60_000, 64_000, 100_000, 130_000)
    assert [limits.allowed(at, 2048) for at in positions] == [2048, 2048, 512, 512, 256]
    assert limits.allowed(130_000, 30) == 30


def test_a_failure_at_the_start_leaves_shorter_prompts_alone():
    limits = StepLimits()
    limits.lower(0, 2048, 512)
    assert [limits.allowed(0, count) for count in (1500, 2048)] == [1500, 512]


def test_a_limit_that_slows_a_prefill_is_raised_in_time():
    limits = StepLimits()
    limits.lower(100, 64, 64)
    steps = [limits.allowed(100, 2048) for _ in range(5000)]
    assert steps[::1000] == [64, 128, 256, 256, 256]


def test_a_prompt_keeps_its_nearest_cache_and_its_longest_whole_prefix():
    older, whole, edited, other = [1, 2], [1, 2, 3], [1, 2, 3, 4, 9], [1, 7, 7, 7]
    keys = [pack(tokens) for tokens in (older, whole, edited, other)]
    assert own_caches(keys, [pack([1, 2, 3, 4, 5])]) == {pack(whole), pack(edited)}
    assert own_caches(keys, [pack([1, 8, 8])]) == set()
