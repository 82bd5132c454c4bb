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
        may_be_of_instances = not isinstance(seam, Wrap) and not hasattr(owner, name)
        if may_be_of_instances and name in _names_in(owner):
            return owner, name
        attribute = getattr(owner, name)
    except (ImportError, AttributeError) as error:
        raise SeamError(f"{seam.target} is gone ({error})") from error
    if seam.parameters:
        _check_parameters(seam, attribute)
    return owner, name


def is_left_out(seam: Seam) -> bool:
    """Return whether a seam is in an optional module that this release does not have."""
    try:
        return seam.if_module_exists and not find_spec(seam.target.partition(":")[0])
    except ModuleNotFoundError:
        return True


def are_present(seams: Iterable[Seam]) -> bool:
    """Return whether the installed upstream has all these seams."""
    try:
        for seam in seams:
            locate(seam)
    except SeamError:
        return False
    return True


@cache
def _names_in(owner: object) -> set[str]:
    """Return the attribute names that a class's code uses. Those of instances show only there."""
    codes = []
    for base in getattr(owner, "__mro__", ()):
        for member in vars(base).values():
            if callable(member):
                function = inspect.unwrap(member)
            else:
                function = getattr(member, "fget", member)
            if inspect.isfunction(function):
                codes.append(function.__code__)
    return set(_names_used(codes))


def _names_used(codes: Iterable[object]) -> Iterator[str]:
    for code in codes:
        if isinstance(code, CodeType):
            yield from code.co_names
            yield from _names_used(code.co_consts)  # inner functions


def _check_parameters(seam: Seam, function: Any) -> None:
    present = inspect.signature(function).parameters
    # A host's own wrapper often takes (*args, **kwargs) and hides the real signature.
    forwards = any(parameter.kind is parameter.VAR_KEYWORD for parameter in present.values())
    named = [name for name in seam.parameters if name != "*"]
    wanted = [name for name in named if name in present or not forwards]
    if [name for name in present if name in wanted] != wanted:
        raise SeamError(f"{seam.target} no longer takes ({', '.join(named)})")
