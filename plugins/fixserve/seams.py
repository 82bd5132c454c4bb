"""Finds a seam in the installed upstream and checks its signature."""

import inspect
from importlib import import_module
from typing import Any

from fixserve.fix import Seam


class SeamError(Exception):
    """The upstream does not have the shape that a fix needs."""


def locate(seam: Seam) -> tuple[Any, str]:
    """Return the module or class that holds the seam, and the seam's name there."""
    module, _, path = seam.target.partition(":")
    *outer, name = path.split(".")
    try:
        owner: Any = import_module(module)
        for step in outer:
            owner = getattr(owner, step)
        attribute = getattr(owner, name)
    except (ImportError, AttributeError) as error:
        raise SeamError(f"{seam.target} is gone ({error})") from error
    if seam.parameters:
        _check_parameters(seam, attribute)
    return owner, name


def _check_parameters(seam: Seam, function: Any) -> None:
    present = inspect.signature(function).parameters
    # A host's own wrapper often takes (*args, **kwargs) and hides the real signature.
    forwards = any(parameter.kind is parameter.VAR_KEYWORD for parameter in present.values())
    wanted = [name for name in seam.parameters if name in present or not forwards]
    if [name for name in present if name in wanted] != wanted:
        raise SeamError(f"{seam.target} no longer takes ({', '.join(seam.parameters)})")
