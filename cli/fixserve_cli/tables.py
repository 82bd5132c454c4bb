"""Terminal output. Cells are text, never markup."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import click
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from fixserve.errors import printable

_STYLES = {
    "on": "green",
    "fixed": "green",
    "right": "green",
    "untested": "yellow",
    "skipped": "red",
    "broken": "bold red",
    "error": "bold red",
    "not needed": "dim",
    "not covered": "dim",
    "disabled": "dim",
}


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, header in enumerate(headers):
        table.add_column(Text(header), overflow="fold", no_wrap=index == 0)
    for row in rows:
        table.add_row(*(Text(printable(cell), style=_STYLES.get(cell, "")) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 200
    console.print(Text(printable(title), style="bold"), table, "", sep="\n")


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[str, int], None]]:
    """Show progress on standard error: a bar on a terminal, or else a line for each stage.

    This yields a function that takes a stage's name and the number of steps just done.
    """
    console = Console(stderr=True)
    label = TextColumn("{task.description}", markup=False)
    columns = (label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=total)
        printed: set[str] = set()

        def advance(stage: str, done: int) -> None:
            if not console.is_terminal and stage not in printed:
                printed.add(stage)
                click.echo(printable(stage), err=True)
            bar.update(task, description=stage, advance=done)

        yield advance
