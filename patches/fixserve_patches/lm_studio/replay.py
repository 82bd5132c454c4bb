"""Holds back the results of a later attempt that the app already has."""

from collections.abc import Generator
from contextlib import closing
from typing import Any, TypeVar

from fixserve import Proceed, Scoped
from fixserve_patches.lm_studio.adapter.engine import Result
from fixserve_patches.mlx.replay import Replay

R = TypeVar("R", bound="ResultReplay")


class ResultReplay(Replay):
    """A request whose reply comes in results, each with any number of tokens."""

    def take_result(self, result: Result) -> bool:
        """Note the attempt's next result, and return whether it is new to the app."""
        are_new = [self.take_token(token.id) for token in result.tokens]
        return not are_new or any(are_new)


def attempt(
    proceed: Proceed[Any], request: R, starting: Scoped[R]
) -> Generator[Result, None, None]:
    """Yield all results of an attempt. The steps that set it up find the request in `starting`."""
    request.start_attempt()
    # Once it has tokens, the app is told of no prefill again.
    results = proceed(prompt_progress_reporter=None) if request.delivered else proceed()
    with closing(results):
        with starting.set(request):
            first = next(results, None)
        if first is not None:
            yield first
            yield from results
