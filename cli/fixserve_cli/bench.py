"""`fixserve bench`."""

import fnmatch
import statistics
from pathlib import Path

import click

from fixserve import FixserveError
from fixserve_cli.context import Invocation, json_option, pass_invocation
from fixserve_cli.files import report_option, write_report
from fixserve_cli.tables import print_json, print_table, progress_bar
from fixserve_compat.bench.chart import CHARTED, as_svg
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.bench.suite import ON_REQUEST, benchmarks


@click.command()
@click.argument("patterns", metavar="[GLOB]...", nargs=-1)
@click.option("--pairs", type=click.IntRange(2), default=12, help="Pairs of runs to measure.")
@json_option
@report_option("--svg", "Also draw the time to the first token after an edit.")
@pass_invocation
def bench(
    invocation: Invocation, patterns: tuple[str, ...], pairs: int, as_json: bool, svg: Path | None
) -> None:
    """Measure what the fixes cost, patched beside unpatched."""
    known = benchmarks(invocation.registry)
    names: list[str] = []
    for pattern in patterns or [name for name in known if name not in ON_REQUEST]:
        matching = fnmatch.filter(known, pattern)
        if not matching:
            raise FixserveError(f"No benchmark matches {pattern!r}. Try {', '.join(known)}.")
        names += [name for name in matching if name not in names]
    if svg and CHARTED.keys().isdisjoint(names):
        raise FixserveError(f"--svg has nothing to draw. Add one of {', '.join(CHARTED)}.")
    results: list[Comparison] = []
    failures: list[str] = []
    with progress_bar(len(names)) as progress:
        for name in names:
            progress(name, 0)
            try:
                results += known[name](pairs)
            except Exception as error:  # the results of the others may have taken hours
                failures.append(f"{name} could not run: {type(error).__name__}: {error}")
            progress(name, 1)
    if as_json:
        print_json([result.as_json() for result in results])
    else:
        headers = ("benchmark", "unpatched", "patched", "median", "quartiles", "target", "")
        print_table("Patched beside unpatched", headers, map(_row, results))
    if failures:
        raise FixserveError("\n".join(failures))
    write_report(svg, lambda: as_svg(results))
    if not all(result.met for result in results):
        raise SystemExit(1)


def _row(result: Comparison) -> list[str]:
    sides = (result.unpatched, result.patched)
    return [
        result.name,
        *(f"{statistics.median(samples):.2f} {result.unit}" for samples in sides),
        f"{result.figure:.3f}",
        "{:.3f} to {:.3f}".format(*result.quartiles),
        *_verdict(result),
    ]


def _verdict(result: Comparison) -> tuple[str, str]:
    """Return the last two cells of a row: the target, and whether it was met."""
    if result.target is None:
        return f"{result.goal.partition(' at ')[0]}, no target", ""
    return f"{result.goal} {result.target:g}", "met" if result.met else "missed"
