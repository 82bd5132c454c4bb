"""Writes calls as a model does whose template has no place for earlier ones.

Such a template shows only in its prompt which family it is of.
"""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fixserve_patches.shared.tool_calls.cursor import ParsedCall

Writer = Callable[[Sequence[ParsedCall]], str]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _objects(calls: Sequence[ParsedCall]) -> list[object]:
    return [{"name": call.name, "arguments": call.arguments} for call in calls]


def in_the_usual_tags(calls: Sequence[ParsedCall]) -> str:
    """Write calls as most models do. Every reader knows this form."""
    return "\n".join(f"<tool_call>\n{_json(each)}\n</tool_call>" for each in _objects(calls))


def _granite(calls: Sequence[ParsedCall]) -> str:
    return f"<|tool_call|>{_json(_objects(calls))}"


def _firefunction(calls: Sequence[ParsedCall]) -> str:
    return f"functools{_json(_objects(calls))}"


def _lfm(calls: Sequence[ParsedCall]) -> str:
    def written(call: ParsedCall) -> str:
        arguments = ", ".join(f"{key}={_json(value)}" for key, value in call.arguments.items())
        return f"{call.name}({arguments})"

    return f"<|tool_call_start|>[{', '.join(map(written, calls))}]<|tool_call_end|>"


def _kimi(calls: Sequence[ParsedCall]) -> str:
    each = (
        f"<|tool_call_begin|>functions.{call.name}:{number}"
        f"<|tool_call_argument_begin|>{_json(call.arguments)}<|tool_call_end|>"
        for number, call in enumerate(calls)
    )
    return f"<|tool_calls_section_begin|>{''.join(each)}<|tool_calls_section_end|>"


def _deepseek_tag(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


def _deepseek_r1(calls: Sequence[ParsedCall]) -> str:
    each = "\n".join(
        f"{_deepseek_tag('tool call begin')}function{_deepseek_tag('tool sep')}{call.name}\n"
        f"```json\n{_json(call.arguments)}\n```{_deepseek_tag('tool call end')}"
        for call in calls
    )
    return _deepseek_tag("tool calls begin") + each + _deepseek_tag("tool calls end")


class _Family(NamedTuple):
    """A prompt with all of these `signs` is for a model whose calls look as `write` has them."""

    signs: tuple[str, ...]
    write: Writer


_FAMILIES = (
    _Family(("<tool_call>",), in_the_usual_tags),
    _Family(("<|tool_call|>",), _granite),
    _Family(("functools[",), _firefunction),
    _Family(("<|im_start|>", "List of tools: "), _lfm),
    _Family(("<|im_system|>tool_declare",), _kimi),
    _Family((_deepseek_tag("Assistant"),), _deepseek_r1),
)


def writer_shown_by(text: str) -> Writer | None:
    """Return how a model writes calls, if its prompt with tools or its template shows that."""
    fitting = (family for family in _FAMILIES if all(sign in text for sign in family.signs))
    return next((family.write for family in fitting), None)
