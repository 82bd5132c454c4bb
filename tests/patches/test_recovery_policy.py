"""The policy after a failure on MLX, without a server."""

import pytest

from fixserve_compat.mlx_lm.inside import metal
from fixserve_patches.mlx.recovery import Kind, Recovery, StepLimits, kind_of, own_caches
from fixserve_patches.shared.checkpoints.tokens import pack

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
    recovery, made = Recovery(), []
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
