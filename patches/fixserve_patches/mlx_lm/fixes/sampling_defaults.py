"""A request without a temperature is decoded greedily, whatever the model recommends.

Gives it the values of the model's generation_config.json, but for those that a flag sets.
"""

from typing import Any

from fixserve import ModuleFix, current_exchange
from fixserve_patches.mlx.generation_config import recommended_for
from fixserve_patches.mlx_lm.adapter import http, server, types, upstream
from fixserve_patches.mlx_lm.adapter.state import model_state, submission_of
from fixserve_patches.shared.command_line import is_on_the_command_line
from fixserve_patches.shared.sampling_defaults import Values, choose_defaults

FIX = ModuleFix(
    __name__,
    links=("https://github.com/ml-explore/mlx-lm/issues/1031",),
    seams=(
        *(upstream.SERVER / "GenerationArguments").seams("sampling logits"),
        *(upstream.SERVER / "SamplingArguments").seams("temperature top_p top_k min_p"),
        (upstream.SERVER / "LogitsProcessorArguments").seam("repetition_penalty"),
    ),
)

# Each parameter has the name of its flag's value, and the default of that.
_FLAGS = {
    "temperature": ("temp", 0),
    "top_p": ("top_p", 1),
    "top_k": ("top_k", 0),
    "min_p": ("min_p", 0),
}


def _defaults_of(provider: types.ModelProvider) -> Values:
    """Return the recommended values that apply to the loaded model."""
    state = model_state(provider.model)
    if state.sampling_defaults is None:
        of_server = {name: getattr(provider.cli_args, dest) for name, (dest, _) in _FLAGS.items()}
        flagged = [
            name
            for name, (dest, usual) in _FLAGS.items()
            if of_server[name] != usual or is_on_the_command_line(f"--{dest.replace('_', '-')}")
        ]
        vocabulary_size = http.facts_of(provider).vocabulary_size
        recommended = recommended_for(server.name_in(provider), vocabulary_size)
        state.sampling_defaults = choose_defaults(of_server, flagged, recommended)
    return state.sampling_defaults


@FIX.after(server.loading)
def _show_defaults(result: object, provider: types.ModelProvider, /) -> None:
    _defaults_of(provider)


@FIX.before(server.submitting)
def _note_given_fields(generation_args: types.GenerationArguments) -> None:
    if exchange := current_exchange():
        given = (name for name, value in exchange.request.body.items() if value is not None)
        submission_of(generation_args).given_fields = frozenset(given)


@FIX.at(server.taken_up)
def _fill_in_defaults(job: server.Job) -> None:
    given = job.submission.given_fields
    if given is None:
        return
    arguments: Any = job.arguments
    for name, value in _defaults_of(job.provider).items():
        if name not in given:
            setattr(arguments.sampling if name in _FLAGS else arguments.logits, name, value)
