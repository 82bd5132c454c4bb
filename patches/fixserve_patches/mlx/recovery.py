"""Applies the retry policy to a failure on MLX, and records what came of it."""

import gc
from collections.abc import Iterable
from contextlib import suppress

from fixserve import record
from fixserve_patches.mlx.adapter.core import mx
from fixserve_patches.mlx.failure import Failure
from fixserve_patches.shared.retry import R, Retryable, RetryQueue, Verdict

# This is the prefill step of every server and app, where it does not tell its own.
DEFAULT_PREFILL_STEP = 2048


def settle_device() -> None:
    """Wait for what is left of failed work, whose errors would strike the next, and free it."""
    with suppress(RuntimeError):
        mx.synchronize()
    gc.collect()
    mx.clear_cache()


def judge(
    queue: RetryQueue[R], interrupted: Iterable[R], failure: Failure, usual_step: int
) -> Verdict[R]:
    """Queue the interrupted requests again, and return what the server has to do."""
    verdict = queue.after_failure(interrupted, failure, usual_step)
    if verdict.refused is not None:
        record(failure.fix_id, "refused", f"one request that fails alone with a {failure.cause}")
    else:
        count = len(verdict.retried)
        requests = "one request" if count == 1 else f"{count} requests"
        record(failure.fix_id, "retried", f"{requests} after a {failure.cause}")
    return verdict


def judge_alone(request: Retryable, failure: Failure, usual_step: int) -> Verdict[Retryable]:
    """Return the verdict on a failed request of a server that has no batch."""
    queue = RetryQueue[Retryable]()
    queue.start(request)
    return judge(queue, [request], failure, usual_step)
