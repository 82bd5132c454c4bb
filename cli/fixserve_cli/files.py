"""Options that name a file to write a report to."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from fixserve import FixserveError


def _writable(_: click.Context, __: click.Parameter, path: Path | None) -> Path | None:
    """Refuse a bad path now, not after the run."""
    if path is not None and not os.access(path.absolute().parent, os.W_OK):
        raise click.BadParameter(f"cannot write in {path.parent}; create that folder first")
    return path


def report_option(name: str, purpose: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    file = click.Path(dir_okay=False, writable=True, path_type=Path)
    return click.option(name, type=file, callback=_writable, help=purpose)


def write_report(path: Path | None, render: Callable[[], str]) -> None:
    if path is not None:
        try:
            path.write_text(render(), encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            raise FixserveError(f"Cannot write {path}: {error.strerror}.") from None
