"""Runs each fix's cases on each release: unpatched, patched, and patched without that fix."""

import inspect
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import fixserve
from fixserve import Fix, FixserveError
from fixserve.host.registry import Registry
from fixserve.host.selection import covers
from fixserve_compat.case import Case, Check
from fixserve_compat.harness.lab import Lab
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.matrix.plan import Column, Plan
from fixserve_compat.matrix.results import CaseResult, Cell, Report, Run, combine, judge

_LOG_TAIL = 2500

# Called with what is happening now, and how many more cases are done.
Progress = Callable[[str, int], object]


def run_once(case: Case, lab: Lab, *, to_first_fault: bool = False) -> Run:
    """Run a case in one lab. An exception becomes the run's error."""
    checks: list[Check] = []
    error = None
    with lab:
        try:
            for check in case.run(lab):
                checks.append(Check(check.claim, bool(check.holds), str(check.observed)))
                if to_first_fault and not check.holds:
                    break
            error = None if checks else "it made no check"
        except Exception as exception:
            error = f"{type(exception).__name__}: {exception}"
        return Run(checks, error, lab.log()[-_LOG_TAIL:])


def run_case(case: Case, testbed: Testbed) -> CaseResult:
    """Run a case unpatched, patched, and patched without its fix."""
    unpatched = run_once(case, testbed.unpatched())
    patched = run_once(case, testbed.patched())
    applies = covers(testbed.registry.fixes[case.fix].affects, testbed.environment.version)
    without = patched  # a fix that is not applied on this release has just been run without
    if applies:
        without = run_once(case, testbed.patched(without=case.fix), to_first_fault=True)
    runs = {"unpatched": unpatched, "patched": patched, "without this fix": without}
    description = " ".join((inspect.getdoc(case.run) or "").split())
    verdict, reason = judge(unpatched, patched, without)
    return CaseResult(case.name, description, case.injected, verdict, reason, runs)


def make_cell(fix: Fix, version: str, cases: list[CaseResult]) -> Cell:
    is_declared = covers(fix.affects, version)
    if not (cases or is_declared):
        reason = "the fix is not applied to this release, and has no case for it"
        return Cell(fix.id, fix.server, version, is_declared, "not covered", reason)
    verdict, reason = combine(cases)
    return Cell(fix.id, fix.server, version, is_declared, verdict, reason, cases)


def run_matrix(plan: Plan, *, jobs: int, progress: Progress = lambda *_: None) -> Report:
    """Run every column of a plan, with `jobs` cases at a time."""
    cells: list[Cell] = []
    pool = ThreadPoolExecutor(jobs)
    try:
        # A release's cases are queued while the last one's still run, so that no core idles.
        finish: Callable[[], list[Cell]] | None = None
        for column in plan.columns:
            following = _start(column, plan.registry, pool, progress)
            if finish:
                cells += finish()
            finish = following
        if finish:
            cells += finish()
    finally:
        pool.shutdown(cancel_futures=True)
    machine = f"{platform.system()} {platform.machine()}"
    return Report(fixserve.__version__, machine, cells, plan.problems)


def _start(
    column: Column, registry: Registry, pool: ThreadPoolExecutor, progress: Progress
) -> Callable[[], list[Cell]]:
    """Queue a release's cases, and return the function that waits for its cells."""
    label = f"{column.server.name} {column.version}"
    progress(f"preparing {label}", 0)
    try:
        testbed = Testbed(column.build(), registry)
    except FixserveError as error:
        progress(label, len(column.cases))
        failed = [
            Cell(fix.id, fix.server, column.version, True, "error", str(error))
            for fix in column.fixes
        ]
        return lambda: failed

    def run(case: Case) -> CaseResult:
        result = run_case(case, testbed)
        progress(label, 1)
        return result

    pending = pool.map(run, column.cases)

    def finish() -> list[Cell]:
        with testbed:
            results = list(zip(column.cases, pending, strict=True))
        return [
            make_cell(fix, column.version, [found for case, found in results if case.fix == fix.id])
            for fix in column.fixes
        ]

    return finish
