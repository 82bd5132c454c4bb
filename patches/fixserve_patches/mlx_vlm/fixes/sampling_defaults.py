"""`min_p` is ignored, whether a request sets it or the model recommends it.

Applies it, and shows the default sampling in the status. The server itself takes the temperature,
`top_p` and `top_k` from generation_config.json.
"""

import math
from typing import Any

import wrapt

from fixserve import ModuleFix, current_exchange
from fixserve.protocol.paths import without
from fixserve_patches.mlx.adapter.core import Array, mx
from fixserve_patches.mlx.generation_config import recommended_for
from fixserve_patches.mlx_vlm.adapter import server, upstream
from fixserve_patches.mlx_vlm.state import model_state, share_model_state
from fixserve_patches.shared.sampling_defaults import choose_defaults, in_generation_config

FIX = ModuleFix(__name__, serving=True, affects=upstream.STAGED, seams=server.LOADED)

_OF_THE_SERVER = {"temperature": 0.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
# The server also takes these from config.json.
_IN_THE_CONFIG = ("temperature", "top_p", "top_k", "do_sample")


@FIX.after(server.loading)
def _read_recommended(result: object, owner: Any, /) -> None:
    config = owner.model.config
    text_config = getattr(config, "text_config", None) or config
    recommended = recommended_for(owner.model_path, getattr(text_config, "vocab_size", None))
    # For a penalty the server copies the whole context at each token, and cannot use a draft.
    recommended = without(recommended, "repetition_penalty")
    in_config = in_generation_config({name: getattr(config, name, None) for name in _IN_THE_CONFIG})
    defaults = choose_defaults({**_OF_THE_SERVER, **in_config}, (), recommended)
    share_model_state(owner).sampling_defaults = defaults


@FIX.before(server.submitting)
def _fill_in_defaults(owner: Any, /, args: object = None) -> None:
    exchange = current_exchange()
    if exchange is None or args is None:
        return
    owner.wait_until_ready()
    for name, value in model_state(owner).sampling_defaults.items():
        if exchange.request.body.get(name) is None:
            setattr(args, name, value)


class _WithMinP(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A sampler that never takes a token whose chance is below this share of the highest."""

    def __init__(self, sampler: object, share: float) -> None:
        super().__init__(sampler)
        self._self_distance = math.log(share)

    def _likely(self, logprobs: Array) -> Array:
        lowest = logprobs.max(axis=-1, keepdims=True) + self._self_distance
        return mx.where(logprobs < lowest, -mx.inf, logprobs)

    def __call__(self, logprobs: Array) -> object:
        return self.__wrapped__(self._likely(logprobs))

    @property
    def sample_target(self) -> object:
        """The sampler's way to draw by row and position. One that has none raises here too."""
        sample = self.__wrapped__.sample_target
        return lambda logprobs, **places: sample(self._likely(logprobs), **places)


@FIX.after(server.making_sampler)
def _apply_min_p(result: object, /, args: Any) -> object:
    return _WithMinP(result, args.min_p) if result is not None and args.min_p else None


@FIX.after(server.choosing_batch)
def _batch_key(result: tuple[object, ...], /, request: Any) -> object:
    """Keep requests with another `min_p` apart, since a batch may have only one sampler."""
    return (*result, request.args.min_p) if request.args.min_p else None
