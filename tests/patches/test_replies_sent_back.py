"""A reply that a client sends back unchanged renders as it was written, so its cache is kept."""

import json

import pytest
from real_templates import markup_of
from round_trip import CONTENTS, SCHEMAS, read, template_of, templates_with_tools, written

from fixserve.protocol.chat_writer import ChatFields
from fixserve.protocol.openai import tool_call
from fixserve_patches.gateway.reply_shape import Trimmer
from fixserve_patches.shared.history.fitting import fitted
from fixserve_patches.shared.history.template import CALL_WITH_TEXT, TOOLS

pytestmark = pytest.mark.server  # the templates come from an upstream's source
QUESTION = {"role": "user", "content": "Hi"}
CALL_ID = "call00000"
CALL = ("write", {"path": "café.py", "content": CONTENTS["a code block"]})
THOUGHT = "It needs a file.\n\nSo I write one."
TEXT = "I will write it.\n\n  Like so."
REPLIES = [
    (thought, text, calls)
    for thought in ("", THOUGHT)
    for text, calls in ((TEXT, []), (TEXT, [CALL]), ("", [CALL]))
]


def rendered(name, messages):
    template = template_of(name)
    return template.render(fitted(messages, template), TOOLS)


def next_prompt(name, thought, text, calls):
    reply = {"role": "assistant", "content": text}
    following = {"role": "user", "content": "Go on."}
    if thought:
        reply["reasoning_content"] = thought
    if calls:
        reply["tool_calls"] = [tool_call(CALL_ID, tool, json.dumps(given)) for tool, given in calls]
        following = {"role": "tool", "tool_call_id": CALL_ID, "content": "Done."}
    return rendered(name, [QUESTION, reply, following])


def as_the_model_writes(name, thought, text, calls):
    """Return the reply in its template's form, or None if the next prompt would not hold it."""
    takes = template_of(name).takes
    has_calls_alone = takes("user", "call", "tool") and not takes("user", CALL_WITH_TEXT, "tool")
    if text and calls and has_calls_alone:
        return None
    prompt = rendered(name, [QUESTION])
    later = next_prompt(name, thought, text, calls)
    ending = written(name, calls) if calls else text
    if not later.startswith(prompt):
        return None
    before, found, _ = later.removeprefix(prompt).partition(ending)
    is_whole = found and thought in before and text in before + found
    return before + found if is_whole else None


def as_the_client_gets(name, prompt, reply):
    """Return the reasoning, the text and the calls, after the server's reader and the gateway."""
    said = read(markup_of(name), prompt, SCHEMAS, reply, step=3)
    message = ChatFields(is_stream=False).of(said.pieces)
    choice = Trimmer(may_call=True).trimmed({"message": message, "finish_reason": said.finish})
    message = choice["message"]
    return message.get("reasoning_content"), message.get("content") or "", said.calls


def test_a_reply_renders_as_it_was_written_wherever_the_template_allows():
    tried = set()
    changed = set()
    for name in templates_with_tools():
        prompt = rendered(name, [QUESTION])
        for parts in REPLIES:
            reply = as_the_model_writes(name, *parts)
            if reply is None:
                continue
            tried.add(name)
            later = next_prompt(name, *as_the_client_gets(name, prompt, reply))
            if not later.startswith(prompt + reply):
                changed.add(name)
    assert len(tried) == 61
    assert not changed


def test_only_the_space_that_the_template_writes_is_dropped():
    prompt = rendered("Reka-Edge", [QUESTION])
    assert as_the_client_gets("Reka-Edge", prompt, "  Indented.")[1] == " Indented."
    assert as_the_client_gets("Reka-Edge", prompt, "No space.")[1] == "No space."
    assert as_the_client_gets("Reka-Edge", f"{prompt} The assistant:", " so.")[1] == " so."
