import json
import re

from support import ROOT

from fixserve.host.selection import covers
from fixserve_compat.matrix import docs
from fixserve_compat.matrix.plan import make_plan


def saved_run():
    return docs.read_report(json.loads((ROOT / docs.SAVED_RUN).read_text()))


def test_the_page_shows_todays_fixes_and_the_saved_run(registry):
    page = (ROOT / docs.PAGE).read_text()
    assert page == docs.updated(page, registry, saved_run()), "run `make docs`"


def test_the_saved_run_passed_and_has_every_fix_on_every_release(registry):
    report = saved_run()
    planned = {
        (fix.id, column.version, covers(fix.affects, column.version))
        for column in make_plan(registry).columns
        for fix in column.fixes
    }
    assert report.problems == []
    assert {(c.fix, c.version, c.declared) for c in report.cells} == planned, "run `make docs`"


def test_the_guide_shows_the_example_plugin_as_it_is():
    example = (ROOT / "examples/fixserve-example/fixserve_example.py").read_text()
    assert example in (ROOT / "docs/plugins.md").read_text()


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_links_to_sections_lead_to_a_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, section in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text()):
            text = (page.parent / target if target else page).read_text()
            headings = (re.sub(r"[^\w -]", "", line) for line in re.findall("^#+ (.*)", text, re.M))
            assert section in [each.lower().replace(" ", "-") for each in headings], (page, section)
