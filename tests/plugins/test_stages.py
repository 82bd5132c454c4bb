import sys
from dataclasses import replace

import pytest
from toy_host import SERVER, start, states

import fixserve
from fixserve import Fix, ModuleFix, Namespace, Seam
from fixserve.host.seams import are_present
from fixserve.seam import WrapStage


def tagging(stage, name, **options):
    step = stage(lambda proceed, /: f"{name}({proceed()})", **options)
    return Fix(id=f"toy.{name}", symptom="", wraps=[step])


def test_steps_run_in_the_order_of_their_server_under_one_wrap(toy):
    original, stage = vars(toy.Engine)["step"], WrapStage(Seam("toy:Engine.step"))
    ordered = replace(SERVER, step_order=("a", "b", "c"))
    start(*(tagging(stage, name) for name in ("c", "a", "other", "b")), server=ordered)
    assert toy.Engine().step(1) == "other(a(b(c(1))))"
    assert vars(toy.Engine)["step"].__wrapped__ is original
    fixserve.deactivate()
    assert (vars(toy.Engine)["step"], stage.steps) == (original, [])


def test_a_fix_that_is_skipped_leaves_no_step(toy):
    stage, gone = WrapStage(Seam("toy:Engine.step")), WrapStage(Seam("toy:gone"))
    half = Fix(id="toy.half", symptom="", wraps=[*tagging(stage, "half").wraps, gone(print)])
    start(tagging(stage, "a"), half, tagging(stage, "old", versions="<1"), tagging(stage, "b"))
    assert (toy.Engine().step(1), states()["toy.half"]) == ("a(b(1))", "skipped")


def stepped(*steps, parameters="a b * c"):
    """`toy.call(a, b, c)` with these steps, the first outermost."""
    stage = Namespace("toy").stage("call", parameters)
    start(Fix(id="toy.steps", symptom="", wraps=[stage(step) for step in steps]))
    return sys.modules["toy"].call


CALLS = [
    ((1, 2, 3), {}),
    ((1, 2), {"c": 3}),
    ((1,), {"b": 2, "c": 3}),
    ((), {"c": 3, "b": 2, "a": 1}),
]


@pytest.mark.parametrize(("args", "kwargs"), CALLS)
def test_a_step_gets_and_changes_arguments_however_they_were_passed(toy, args, kwargs):
    toy.call = lambda a, b, c: [a, b, c]
    call = stepped(
        lambda proceed, /, c: [*proceed(c=10 * c), "around"],
        lambda b, c: {"b": b + c},
        lambda result, /, b: [*result, b],
        lambda result, /: None,
        lambda: None,
    )
    assert call(*args, **kwargs) == [1, 32, 30, 32, "around"]


def test_a_step_sees_its_default_and_keeps_a_keyword_of_its_own(toy):
    toy.call = lambda a, b=2, c=3: [a, b, c]
    call = stepped(lambda result, /, b="unset", *, own=None: [*result, b, own])
    assert call(1, own="mine") == [1, 2, 3, "unset", "mine"]


def test_arguments_keep_their_names_under_a_wrapper_that_hides_them(toy):
    toy.call = lambda *args, **kwargs: [args, kwargs]
    call = stepped(lambda b, c=None: {"b": [b, c]})
    assert call(1, 2, "other", c=3) == [(1, [2, 3], "other"), {"c": 3}]
    assert call(1, 2, "other") == [(1, [2, None], "other"), {}]


def test_a_module_declares_its_fix(toy, monkeypatch):
    module = type(sys)("plugin.toy.fixes.own_size", "It is wrong.\n\nMends it,\nfor good.\n")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    fix = ModuleFix(module.__name__)
    fix.wrap(Namespace("toy:Engine"), "step")(lambda size: {"size": size + 1})
    start(fix := fix.frozen())
    assert fix in {fix}
    assert (fix.id, fix.symptom, fix.remedy) == (
        "toy.own-size",
        "It is wrong.",
        "Mends it, for good.",
    )
    assert toy.Engine().step(1) == 2


def test_a_wrap_is_skipped_if_upstream_lacks_a_parameter_that_its_step_names(toy):
    wrap = Namespace("toy:Engine").wrap("step", lambda width: None)
    start(Fix(id="toy.stale", symptom="", wraps=[wrap]))
    assert (toy.Engine().step(1), states()["toy.stale"]) == (1, "skipped")


@pytest.mark.parametrize(
    ("name", "found"), [("_size", True), ("_later", True), ("_inherited", True), ("_gone", False)]
)
def test_a_seam_may_be_an_attribute_of_instances(toy, name, found):
    class Base:
        def __init__(self):
            self._inherited = 0

    class Owner(Base):
        def __init__(self):
            self._size = 1

        @property
        def later(self):
            return lambda: self._later

    sys.modules["toy"].Owner = Owner
    assert are_present([Seam(f"toy:Owner.{name}")]) == found
