"""Learns from a template which marks stand around a model's reasoning and around its answer."""

import re
from typing import NamedTuple

from fixserve_patches.shared.tool_calls.cursor import ParsedCall
from fixserve_patches.shared.tool_calls.forms import TAG
from fixserve_patches.shared.tool_calls.samples import (
    ANSWER,
    THOUGHT,
    Samples,
    last_mark_of,
    shared_start,
)

_THINK_TAG = re.compile(r"</?((?:\w+[:|])?think(?:[:_]\w+)?)>")
_OTHER_THINKING = (
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
)
# A tag, with the word that it names, as in `<|start|>assistant`, or that leads to it.
_MARK = re.compile(rf"(?:\w+=\w+)?(?:{TAG.pattern})(?:\w+(?![\w=]))?")


class Turn(NamedTuple):
    """The tags that open and close `thinking`, and the `wrappers` that only frame an answer."""

    thinking: tuple[str, str] | None
    wrappers: tuple[str, ...]


def learn_turn(samples: Samples, source: str) -> Turn:
    """Return the marks of a reply under the template with this `source`."""
    thinking = _usual_thinking(samples, source) or _learnt_thinking(samples)
    return Turn(thinking, _wrappers(samples, thinking or ("", "")))


def thinking_opened_by(prompt_end: str) -> tuple[str, str] | None:
    """Return the tags of a thought that a prompt has opened. Some differ with the effort."""
    found = _THINK_TAG.fullmatch(last_mark_of(prompt_end.rstrip()))
    return _pair_of(found[1]) if found and not found[0].startswith("</") else None


def _pair_of(name: str) -> tuple[str, str]:
    return f"<{name}>", f"</{name}>"


def _usual_thinking(samples: Samples, source: str) -> tuple[str, str] | None:
    text = source + samples.whole_prompt
    closings = (tag[1] for tag in _THINK_TAG.finditer(text) if tag[0].startswith("</"))
    if name := next(closings, None):
        return _pair_of(name)
    other = next((pair for pair in _OTHER_THINKING if pair[1] in text), None)
    return other or thinking_opened_by(samples.prompt)


def _learnt_thinking(samples: Samples) -> tuple[str, str] | None:
    """Return the marks that a sample's reasoning has around it, and its answer has not."""
    before, _, rest = samples.answer_with_thought.partition(THOUGHT)
    between, has_answer, _ = rest.partition(ANSWER)
    closing = _MARK.search(between)
    if not (has_answer and closing):
        return None
    marks = _MARK.findall(before)
    before_answer = _MARK.findall(samples.answer.partition(ANSWER)[0])
    opening = ""
    while marks and before_answer[-1:] == marks[-1:]:
        opening = marks.pop() + opening
        before_answer.pop()
    if marks:
        return marks[-1] + opening, closing[0]
    # The reasoning has no mark of its own, but the prompt ends with words that begin it.
    words = samples.prompt.removeprefix(shared_start(samples.prompt, before)).strip()
    return (words, closing[0]) if words else None


def _wrappers(samples: Samples, thinking: tuple[str, str]) -> tuple[str, ...]:
    """Return the marks around an answer, if the model has to write one before it."""
    before, has_answer, after = samples.answer.partition(ANSWER)
    shared = shared_start(samples.prompt, before)

    def without_thinking(text: str) -> str:
        return text.replace(thinking[1], "").replace(thinking[0], "")

    opening = without_thinking(before.removeprefix(shared))
    if not (has_answer and opening.strip()):
        return ()
    if not _MARK.search(opening):  # a word, which goes on from a mark in the prompt
        return (last_mark_of(shared) + opening,)
    between = samples.answer_with_thought.partition(THOUGHT)[2].partition(ANSWER)[0]
    with_a_call = samples.turn_with([ParsedCall("probe_tool", {}, "probe0id0")], ANSWER)
    beside_a_call = with_a_call.removeprefix(shared).rpartition(ANSWER)[0]
    marks = _MARK.findall(" ".join([opening, between, beside_a_call, after]))
    return tuple(mark for mark in dict.fromkeys(marks) if mark not in thinking)
