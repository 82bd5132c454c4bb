"""Finds a seam in the installed upstream and checks its signature."""

import inspect
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import CodeType
from typing import Any

from fixserve.seam import Seam, Wrap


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
        if not (isinstance(seam, Wrap) or hasattr(owner, name)) and name in _names_in(owner):
            return owner, name
        attribute = getattr(owner, name)
    except (ImportError, AttributeError) as error:
        raise SeamError(f"{seam.target} is gone ({error})") from error
    if seam.parameters:
        _check_parameters(seam, attribute)
    return owner, name


def is_left_out(seam: Seam) -> bool:
    """Whether it is in a module that this release may lack, and does."""
    try:
        return seam.if_module_exists and not find_spec(seam.target.partition(":")[0])
    except ModuleNotFoundError:
        return True


def are_present(seams: Iterable[Seam]) -> bool:
    try:
        return all(map(locate, seams))
    except SeamError:
        return False


@cache
def _names_in(owner: object) -> set[str]:
    """The attributes that a class's own code uses. Those of instances show nowhere else."""
    members = (m for kind in getattr(owner, "__mro__", ()) for m in vars(kind).values())
    functions = (inspect.unwrap(m) if callable(m) else getattr(m, "fget", m) for m in members)
    codes = [function.__code__ for function in functions if inspect.isfunction(function)]
    return set(_names_used(codes))


def _names_used(codes: Iterable[object]) -> Iterator[str]:
    for code in codes:
        if isinstance(code, CodeType):
            yield from (*code.co_names, *_names_used(code.co_consts))


def _check_parameters(seam: Seam, function: Any) -> None:
    present = inspect.signature(function).parameters
    # A host's own wrapper often takes (*args, **kwargs) and hides the real signature.
    forwards = any(parameter.kind is parameter.VAR_KEYWORD for parameter in present.values())
    named = [name for name in seam.parameters if name != "*"]
    wanted = [name for name in named if name in present or not forwards]
    if [name for name in present if name in wanted] != wanted:
        raise SeamError(f"{seam.target} no longer takes ({', '.join(named)})")
