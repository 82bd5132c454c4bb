import sys

import pytest
from toy_host import start, states

import fixserve
from fixserve import Fix, Seam
from fixserve.host.seams import are_present
from fixserve.seam import WrapStage


def tagging(stage, name, **options):
    step = stage(lambda wrapped, _, size: f"{name}({wrapped(size)})", **options)
    return Fix(id=f"toy.{name}", symptom="", wraps=[step])


def test_steps_run_in_the_order_of_their_stage_under_one_wrap(toy):
    original, stage = vars(toy.Engine)["step"], WrapStage(Seam("toy:Engine.step"), order="a b c")
    start(*(tagging(stage, name) for name in ("c", "a", "other", "b")))
    assert toy.Engine().step(1) == "other(a(b(c(1))))"
    assert vars(toy.Engine)["step"].__wrapped__ is original
    fixserve.deactivate()
    assert (vars(toy.Engine)["step"], stage.steps) == (original, [])


def test_a_fix_that_is_skipped_leaves_no_step(toy):
    stage, gone = WrapStage(Seam("toy:Engine.step")), WrapStage(Seam("toy:gone"))
    half = Fix(id="toy.half", symptom="", wraps=[*tagging(stage, "half").wraps, gone(print)])
    start(tagging(stage, "a"), half, tagging(stage, "old", versions="<1"), tagging(stage, "b"))
    assert (toy.Engine().step(1), states()["toy.half"]) == ("a(b(1))", "skipped")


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
