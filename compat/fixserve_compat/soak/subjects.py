"""Says how each server is started for a soak."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fixserve_compat import Lab, LiveServer
from fixserve_compat.llama_cpp import serving as llama_cpp
from fixserve_compat.llama_server import serving as llama_server
from fixserve_compat.mlx_lm import serving as mlx_lm
from fixserve_compat.mlx_vlm import serving as mlx_vlm

Started = AbstractContextManager[LiveServer]


@dataclass(frozen=True)
class Subject:
    """A server to soak, on a tiny model.

    With `cold_flags` and `cold_fields`, an unpatched server uses no cache. One that
    `keeps_last_prompt` has to be sent an unrelated one before each cold run. The clients are shared
    out among `other_models` too. `server` is given where it is not the subject's name.
    """

    serve: Callable[..., Started]
    flags: Sequence[object] = ()
    cold_flags: Sequence[object] = ()
    cold_fields: tuple[tuple[str, Any], ...] = ()
    keeps_last_prompt: bool = False
    kind: str | None = "hybrid"
    model: Callable[[Lab], str] = lambda _: "default_model"
    other_models: Sequence[str] = ()
    takes_images: bool = False
    server: str | None = None

    def start(self, lab: Lab, *, cold: bool = False, **options: Any) -> Started:
        # Each cache has a budget that the first half of a run can fill.
        variables = {"FIXSERVE_CHECKPOINT_BYTES": "16MB", **options.get("variables", {})}
        options |= {"gateway": True, "variables": variables}
        if self.kind:
            options["kind"] = self.kind
        flags = (*self.flags, *self.cold_flags) if cold else self.flags
        return self.serve(lab, *flags, **options)


SUBJECTS = {
    "mlx-lm": Subject(mlx_lm.serve, cold_flags=("--prompt-cache-size", 0)),
    "mlx-vlm": Subject(mlx_vlm.serve, kind=None, model=mlx_vlm.tiny_gemma, takes_images=True),
    "llama-cpp": Subject(llama_cpp.serve, keeps_last_prompt=True),
    "llama-server": Subject(
        llama_server.serve, ("-cram", 16), cold_fields=(("cache_prompt", False),)
    ),
}


def _with_a_projector(lab: Lab, *flags: object, **options: Any) -> Started:
    return llama_server.serve(lab, *llama_server.image_flags(), *flags, **options)


_SEEING = replace(SUBJECTS["llama-server"], serve=_with_a_projector, takes_images=True)
SOAKED = SUBJECTS | {
    "llama-server": _SEEING,
    "llama-router": replace(
        _SEEING,
        serve=partial(llama_server.route, kinds=("dense", "deltanet")),
        kind=None,
        model=lambda _: "deltanet",
        other_models=("dense",),
        server="llama-server",
    ),
}
