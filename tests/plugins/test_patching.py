import importlib

import pytest

from fixserve import Seam, Wrap
from fixserve.host.patching import apply_all, undo_all
from fixserve.host.seams import SeamError


def tag(label):
    return lambda wrapped, instance, *args, **kwargs: f"{label}({wrapped(*args, **kwargs)})"


def test_every_kind_of_attribute_is_wrapped_and_restored(toy):
    before = dict(vars(toy.Engine)), toy.greet
    targets = ("greet", "Engine.step", "Engine.make", "Engine.inherited")
    patches = apply_all(Wrap(f"toy:{target}", tag("a")) for target in targets)
    engine = toy.Engine()
    assert [toy.greet("x"), engine.step(1), toy.Engine.make(), engine.inherited()] == [
        "a(hello x!)",
        "a(1)",
        "a(Engine)",
        "a(inherited)",
    ]
    assert toy.Base().inherited() == "inherited"
    undo_all(patches)
    assert vars(toy.Engine).keys() == before[0].keys()
    assert all(vars(toy.Engine)[name] is value for name, value in before[0].items())
    assert toy.greet is before[1]


@pytest.mark.parametrize(
    "missing",
    [
        Seam("toy:gone"),
        Seam("no_such_module:greet"),
        Seam("toy:greet", parameters=("name", "colour")),
        Seam("toy:greet", parameters=("mark", "name")),
        Wrap("toy:__version__", tag("b")),
    ],
)
def test_nothing_is_applied_when_one_seam_does_not_match(toy, missing):
    original = toy.greet
    with pytest.raises(SeamError, match=missing.target):
        apply_all([Wrap("toy:greet", tag("a")), missing])
    assert toy.greet is original


def test_wraps_come_off_in_any_order(toy):
    original = toy.greet
    inner, outer = (apply_all([Wrap("toy:greet", tag(label))]) for label in "ab")
    assert toy.greet("x") == "b(a(hello x!))"
    undo_all(inner)
    assert toy.greet("x") == "b(hello x!)"
    undo_all(outer)
    assert toy.greet is original


def test_a_hosts_own_patch_survives_on_either_side(toy):
    def host_patch(label):
        step = toy.Engine.step
        toy.Engine.step = lambda *args, **kwargs: f"{label}({step(*args, **kwargs)})"

    host_patch("early")
    patches = apply_all([Wrap("toy:Engine.step", tag("ours"), parameters=("size",))])
    host_patch("late")
    assert toy.Engine().step(1) == "late(ours(early(1)))"
    undo_all(patches)
    assert toy.Engine().step(1) == "late(early(1))"


def test_names_imported_earlier_are_reached(toy):
    user = importlib.import_module("toy_user")
    patches = apply_all([Wrap("toy:greet", tag("a"))])
    assert user.hello("x") == "a(hello x!)"
    undo_all(patches)
    assert user.hello("x") == "hello x!"


def test_wrapping_an_imported_name_leaves_its_source_alone(toy):
    patches = apply_all([Wrap("toy_user:hello", tag("a"))])
    assert importlib.import_module("toy_user").hello("x") == "a(hello x!)"
    assert toy.greet("x") == "hello x!"
    undo_all(patches)
