"""Writes earlier calls into a message's text, where the template has no place for them.

A model copies what it sees there, so they must look as it writes them itself.
"""

import json

from fixserve.protocol.openai import parts_of, text_part
from fixserve.protocol.paths import Body
from fixserve_patches.shared.history.content import (
    Message,
    calls_of,
    joined,
    whole_arguments,
    without,
)
from fixserve_patches.shared.history.template import CALL, Template
from fixserve_patches.shared.tool_calls.cursor import ParsedCall
from fixserve_patches.shared.tool_calls.markup import written_calls
from fixserve_patches.shared.tool_calls.samples import Samples
from fixserve_patches.shared.tool_calls.turns import learn_turn
from fixserve_patches.shared.tool_calls.writing import in_the_usual_tags, writer_shown_by


def calls_as_text(message: Message, template: Template) -> Message:
    """Return a message with its tool calls at the end of its text, in the model's own markup."""
    written = _written([_parsed(call) for call in calls_of(message)], template)
    parts = [*parts_of(message.get("content")), text_part(written)]
    return {**without(message, "tool_calls"), "content": joined(parts, "\n")}


def _parsed(call: Body) -> ParsedCall:
    arguments = whole_arguments(call["function"].get("arguments"))
    parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    return ParsedCall(call["function"]["name"], parsed, str(call.get("id") or ""))


def _written(calls: list[ParsedCall], template: Template) -> str:
    samples = Samples(template)
    if template.takes("user", CALL, "tool"):  # only this place in the history takes none
        own = written_calls(samples, learn_turn(samples, ""), calls)
        if all(call.name in own for call in calls):
            return own
    if template.findings.prompt_with_tools is None:
        template.findings.prompt_with_tools = samples.whole_prompt
    write = writer_shown_by(template.findings.prompt_with_tools) or in_the_usual_tags
    return write(calls)
