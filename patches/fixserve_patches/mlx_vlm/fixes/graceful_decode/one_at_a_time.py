"""Recovery in the releases without a batch, which generate in the request's own call."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import wrapt

from fixserve import Proceed, Scoped
from fixserve_patches.mlx.failure import Failure, kind_of
from fixserve_patches.mlx.prefill import cut_embeddings, in_safe_steps
from fixserve_patches.mlx.processors import steering
from fixserve_patches.mlx.recovery import DEFAULT_PREFILL_STEP, judge_alone, settle_device
from fixserve_patches.mlx.replay import Replay
from fixserve_patches.shared.retry import SMALLEST_STEP


class Request(Replay):
    """A call of `stream_generate`, across every attempt at it."""

    def __init__(self) -> None:
        super().__init__()
        # Whether its prompt is known to give the same answer in smaller prefill steps.
        self.can_be_cut = False


# This is the request whose attempt is being set up, until that has its first result.
starting = Scoped[Request]()


class GuardedModel(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A model that reads a prompt in steps that can be undone, if the prompt can be cut."""

    def __init__(self, model: Any, request: Request, prompt_length: int, fix_id: str) -> None:
        super().__init__(model)
        self._self_request = request
        self._self_guarded = in_safe_steps(model.language_model, fix_id, prompt_length, _cut)

    @property
    def language_model(self) -> Any:
        if self._self_request.can_be_cut:
            return self._self_guarded
        return self.__wrapped__.language_model

    def get_input_embeddings(self, input_ids: Any, pixel_values: Any, **options: Any) -> Any:
        """Return the prompt's embeddings, and note whether it can be cut.

        These releases pass any other input whole to each step, which some models then misread.
        """
        model = self.__wrapped__
        output = model.get_input_embeddings(input_ids, pixel_values, **options)
        inputs = [name for name, value in output.to_dict().items() if value is not None]
        is_plain = pixel_values is None and inputs == ["inputs_embeds"]
        self._self_request.can_be_cut = is_plain and not getattr(model, "no_chunked_prefill", False)
        return output


def _cut(options: dict[str, Any], start: int, end: int) -> dict[str, Any]:
    """Return the arguments that the server would pass for a smaller prefill step."""
    return cut_embeddings(options, start, end) | {"n_to_process": end - start}


def resuming(proceed: Proceed[Any], given: dict[str, Any], fix_id: str) -> Iterator[object]:
    """Yield the results of `stream_generate`, and call it again after an error of the device."""
    request = Request()
    while True:
        request.start_attempt()
        try:
            with closing(proceed(**_changes_for(request, given))) as results:
                with starting.set(request):
                    result = next(results, None)
                while result is not None:
                    if request.take_token(result.token):
                        yield result
                    result = next(results, None)
            return
        except Exception as error:
            if not kind_of(error).is_of_the_device:
                raise
            failure = Failure.of(error, fix_id)
        settle_device()
        usual_step = given.get("prefill_step_size") or DEFAULT_PREFILL_STEP
        step = usual_step if request.can_be_cut else SMALLEST_STEP  # which leaves no smaller one
        if judge_alone(request, failure, step).refused is not None:
            raise failure.as_api_error()


def _changes_for(request: Request, given: dict[str, Any]) -> dict[str, object]:
    """Return the arguments in which a request's next attempt differs from its first."""
    changes: dict[str, object] = {}
    if request.recovery.step is not None:
        changes["prefill_step_size"] = request.recovery.step
    if request.delivered:
        processors = given.get("logits_processors") or []
        changes["logits_processors"] = [*processors, steering(request.delivered)]
    return changes
