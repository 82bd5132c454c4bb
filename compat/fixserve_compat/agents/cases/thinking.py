"""Switches, efforts and budgets for thinking, and replies that loop."""

from fixserve_compat import Check, Evidence, Lab
from fixserve_compat.agents import thinker
from fixserve_compat.agents.cases.common import asking, on_each
from fixserve_compat.agents.helper import CHAT, Said

# These are the documented bounds for a loop of one token, with the tokens between two checks.
_THOUGHT_BOUND = 1024 + 64
_ANSWER_BOUND = 4096 + 64
_AROUND_A_LOOP = 16


def _has_decided(claim: str, said: Said, *, after: int) -> Check:
    is_in_time = (said.usage.generated or 0) <= after + _AROUND_A_LOOP
    return Check(claim, said.text == thinker.DECIDED and is_in_time, str(said))


def thinking_in_any_spelling(lab: Lab) -> Evidence:
    """The template has only a switch. Turning that off puts two more tokens into the prompt."""
    with asking(lab, model=thinker.thinker()) as ask:
        plain = ask(CHAT, "Hi", max_tokens=20)
        for name, value in (("reasoning_effort", "none"), ("thinking", {"type": "disabled"})):
            prompt = ask(CHAT, "Hi", max_tokens=1, **{name: value}).usage.prompt
            yield Check.equal(f"{name} turns it off", prompt, (plain.usage.prompt or 0) + 2)
        said = ask(CHAT, thinker.BROOD, max_tokens=100, thinking_budget_tokens=32)
        yield _has_decided("a budget closes the thought", said, after=32)
        said = ask(CHAT, thinker.BROOD, max_tokens=560, reasoning_effort="minimal")
        yield _has_decided("so does the lowest effort", said, after=512)
    is_counted = 0 < (plain.usage.reasoning or 0) < (plain.usage.generated or 0)
    yield Check("the reasoning is counted", is_counted, str(plain))


def looping_thought(lab: Lab) -> Evidence:
    """The model repeats one word in its reasoning, and has an answer for when that is closed."""
    with asking(lab, model=thinker.thinker()) as ask:
        said = ask(CHAT, thinker.BROOD, max_tokens=_THOUGHT_BOUND + 64)
    yield _has_decided("the model answers", said, after=_THOUGHT_BOUND)


def looping_answer(lab: Lab) -> Evidence:
    """The model repeats one word in its answer."""
    with asking(lab, model=thinker.thinker()) as ask:
        said = ask(CHAT, thinker.RAMBLE, max_tokens=_ANSWER_BOUND + 64)
    is_in_time = 4096 <= (said.usage.generated or 0) <= _ANSWER_BOUND + _AROUND_A_LOOP
    yield Check("it is cut", said.finish == "length" and is_in_time, str(said))


CASES = [
    *on_each("thinking-controls", thinking_in_any_spelling),
    *on_each("loop-guard", looping_thought),
    *on_each("loop-guard", looping_answer),
]
