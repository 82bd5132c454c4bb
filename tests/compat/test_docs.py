import re

from support import ROOT

from fixserve.host.selection import covers
from fixserve_compat import docs
from fixserve_compat.plan import make_plan
from fixserve_compat.results import Cell, Report


def test_the_fix_list_and_the_matrix_are_current(registry):
    # A run passes only if each cell is as its fix declares, so the page is known without one.
    cells = [
        Cell(fix.id, fix.server, column.version, needed, "fixed" if needed else "not needed", "")
        for column in make_plan(registry).columns
        for fix in column.fixes
        for needed in [covers(fix.affects, column.version)]
    ]
    page = (ROOT / docs.PAGE).read_text()
    assert page == docs.updated(page, registry, Report("", "", cells)), "run `make docs`"


def test_the_guide_shows_the_example_plugin_as_it_is():
    example = (ROOT / "examples/fixserve-example/fixserve_example.py").read_text()
    assert example in (ROOT / "docs/plugins.md").read_text()


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
