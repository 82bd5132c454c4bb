"""Holds what the cases for agents share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fixserve_compat import Case, Evidence, Lab
from fixserve_compat.agents.helper import Asker, helper
from fixserve_compat.agents.scripted import model_in, serve

SERVERS = ("mlx-lm", "mlx-vlm", "llama-cpp", "llama-server")
# The releases of mlx-vlm that can load the scripted model.
WITH_TEXT_MODELS = ">=0.5"


def on_each(
    name: str, run: Callable[[Lab], Evidence], servers: Sequence[str] = SERVERS
) -> list[Case]:
    """Return the same case for the fix of that name on each server."""
    versions = {"mlx-vlm": WITH_TEXT_MODELS}
    return [Case(f"{server}.{name}", run, versions=versions.get(server, "")) for server in servers]


@contextmanager
def asking(lab: Lab, *flags: object, model: Path | None = None, **options: Any) -> Iterator[Asker]:
    """Start a server on a scripted model, by default the one of `helper`."""
    model = model or helper()
    with serve(lab, model, *flags, **options) as server:
        needs_name = lab.environment.server.name == "mlx-vlm"
        yield Asker(server, model_in(lab, model)) if needs_name else Asker(server)
