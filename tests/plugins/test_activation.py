import importlib
import importlib.util
import logging
from dataclasses import replace
from types import SimpleNamespace

import pytest
from toy_host import SERVER, plugin, start, states

import fixserve
from fixserve import Fix, FixserveError, Seam, Wrap, hookimpl
from fixserve.host.registry import Registry

SHOUT = Fix(
    id="toy.shout",
    symptom="It mumbles.",
    wraps=[Wrap("toy:greet", lambda wrapped, _, name: wrapped(name).upper() + "!")],
)
MISFIT = Fix(id="toy.misfit", symptom="", seams=[Seam("toy:gone")], wraps=SHOUT.wraps)


def test_twice_is_the_same_as_once_and_it_can_be_undone(toy):
    start(SHOUT)
    start(SHOUT)
    assert toy.greet("x") == "HELLO X!!"
    fixserve.deactivate()
    assert toy.greet("x") == "hello x!"


def test_a_later_import_is_fixed_even_after_a_probe_for_it(toy_source):
    start(SHOUT)
    assert importlib.util.find_spec("toy")
    toy = importlib.import_module("toy")
    assert toy.greet("x") == "HELLO X!!"
    assert "__version__" in toy.__loader__.get_source("toy")


@pytest.mark.parametrize(
    ("version", "affects", "state"),
    [
        ("2.0", "", "on"),
        ("2.0", "<2", "not needed"),
        ("2.0.dev3", ">=2", "on"),
        ("2.1", "", "untested"),
        ("0.9", "", "skipped"),
        ("not a version", "", "skipped"),
    ],
)
def test_the_version_decides(toy, version, affects, state):
    toy.__version__ = version
    start(replace(SHOUT, affects=affects))
    assert states() == {"toy.shout": state}
    assert toy.greet("x").isupper() == (state in ("on", "untested"))


def test_a_fix_without_its_seam_is_skipped_with_one_warning(toy, caplog):
    start(MISFIT, SHOUT)
    assert states() == {"toy.misfit": "skipped", "toy.shout": "on"}
    assert toy.greet("x") == "HELLO X!!"
    assert [r.levelno for r in caplog.records if "toy:gone" in r.getMessage()] == [logging.WARNING]


def test_strict_mode_stops_at_a_skipped_fix(toy):
    with pytest.raises(FixserveError, match=r"toy\.misfit"):
        start(MISFIT, strict=True)


def test_all_fixes_come_off_when_the_server_cannot_be_connected(toy):
    start(SHOUT, server=replace(SERVER, wraps=[Wrap("toy:gone", print)]))
    assert states() == {"toy.shout": "skipped"}
    assert toy.greet("x") == "hello x!"


@pytest.mark.parametrize(
    ("first", "settings", "expected"),
    [
        (SHOUT, {"only": ("toy.then",)}, ["on", "on", "disabled"]),
        (SHOUT, {"disable": ("sh*",)}, ["disabled", "disabled", "on"]),
        (SHOUT, {"only": ("toy.*",), "disable": ("other",)}, ["on", "on", "disabled"]),
        (MISFIT, {}, ["skipped", "skipped", "on"]),
    ],
)
def test_selection_follows_requirements(toy, first, settings, expected):
    then = Fix(id="toy.then", symptom="", requires=[first.id])
    start(first, then, Fix(id="toy.other", symptom=""), **settings)
    assert list(states().values()) == expected


def test_a_serving_fix_waits_for_the_serving_module(toy):
    start(replace(SHOUT, serving=True), server=replace(SERVER, serving_module="toy_user"))
    assert (states(), toy.greet("x")) == ({}, "hello x!")
    assert importlib.import_module("toy_user").hello("x") == "HELLO X!!"
    assert states() == {"toy.shout": "on"}


def test_an_unknown_id_suggests_the_nearest(toy):
    with pytest.raises(FixserveError, match=r"Did you mean 'toy\.shout'"):
        start(SHOUT, disable=("toy.shuot",))


@pytest.mark.parametrize(
    ("load", "cause"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: exit(3), "SystemExit"),
        (lambda: SimpleNamespace(fixserve_fixes=hookimpl(lambda: 1 / 0)), "ZeroDivisionError"),
        (plugin(MISFIT, replace(SHOUT)), "declared twice"),
        (plugin(replace(SHOUT, id="Shout")), "SERVER.NAME"),
        (plugin(replace(SHOUT, id="toi.x")), "Did you mean 'toy'"),
        (plugin(replace(MISFIT, affects="newer")), "InvalidSpecifier"),
        (plugin(replace(MISFIT, requires=["toy.nothing"])), "toy.nothing"),
    ],
)
def test_a_faulty_plugin_is_named_and_skipped_whole(load, cause):
    registry = Registry([("good", plugin(SHOUT, servers=[SERVER])), ("faulty", load)])
    assert list(registry.fixes) == ["toy.shout"]
    (problem,) = registry.problems
    assert "'faulty'" in problem
    assert cause in problem
