"""Under every real template, the calls in a reply are those that the unpatched server finds."""

import json
import random
from dataclasses import dataclass
from functools import cache

import pytest
from ordinary_text import (
    EXAMPLE,
    SCHEMAS,
    TOOL,
    Reply,
    dialect_of,
    plain_reply,
    random_replies,
    template_names,
    variables_of,
)
from puppets import Puppets

from fixserve.protocol.events import ToolCall
from fixserve_compat.agents.helper import CHAT, MESSAGES, RESPONSES
from fixserve_compat.agents.slips import tools_for
from fixserve_patches.shared.tool_calls.options import ToolOptions

pytestmark = [pytest.mark.full, pytest.mark.server]
WHOLE_CALL = (TOOL, {"first_key": "value 0", "second_key": "second value", "third_key": 7531})
# Its parser joins the text before and after the calls, so only a stream shows where they stood.
JOINS_TEXT = "inclusionai-ling-3.0-flash"


@dataclass(frozen=True)
class Sample:
    template: str
    reply: Reply
    is_streamed: bool
    is_limited: bool = False


@cache
def dialects():
    return {template: dialect_of(template) for template in template_names()}


def samples_of(template, dialect, count):
    """Return random replies, and then a whole call and parts of one that end at the limit."""
    chance = random.Random(template)
    samples = [
        Sample(template, reply, is_streamed=chance.random() < 0.5)
        for reply in random_replies(dialect, template, count)
    ]
    lengths = chance.sample(range(2, len(dialect.call("value 0"))), 1 + count // 4)
    for length in (None, *lengths):
        reply = plain_reply(dialect, call_length=length)
        samples.append(Sample(template, reply, chance.random() < 0.5, is_limited=True))
    return samples


def answers_of(lab, puppets, samples):
    answers = []
    with lab, puppets.served_by(lab) as say:
        for sample in samples:
            body = {"tools": tools_for(CHAT, SCHEMAS), "stream": sample.is_streamed}
            body["chat_template_kwargs"] = variables_of(sample.template)
            if sample.is_limited:
                body["max_tokens"] = len(sample.reply.pieces)
            answers.append(say(sample.template, sample.reply.pieces, **body))
    return answers


def fault_of(sample, bare, patched):
    if bare.usage.prompt not in (None, patched.usage.prompt or bare.usage.prompt):
        return "changes the prompt"
    if any(EXAMPLE in str(arguments) for _, arguments in patched.calls):
        return "runs an example"
    if sample.is_limited:
        if any(call != WHOLE_CALL for call in patched.calls):
            return "runs a call that was cut"
        is_due = sample.reply.values and WHOLE_CALL in bare.calls
        return "loses a call at the limit" if is_due and not patched.calls else ""
    if bare.reply.error:
        return ""
    meant = [call for call in bare.calls if EXAMPLE not in str(call[1])]
    return "loses a call" if any(call not in patched.calls for call in meant) else ""


@pytest.mark.parametrize(
    ("server", "version", "count", "least_templates"),
    [
        ("llama-server", "1!1.0.0", 3, 55),
        ("mlx-lm", "0.32.2", 3, 35),
        pytest.param("llama-server", "1!1.0.0", 30, 55, marks=pytest.mark.slow),
        pytest.param("mlx-lm", "0.32.2", 12, 35, marks=pytest.mark.slow),
    ],
)
def test_no_call_is_lost_and_no_example_is_run(testbed, server, version, count, least_templates):
    by_template = {name: samples_of(name, dialect, count) for name, dialect in dialects().items()}
    puppets = Puppets({name: [s.reply.pieces for s in its] for name, its in by_template.items()})
    samples = [sample for its in by_template.values() for sample in its]
    bare = answers_of(testbed(version, server).unpatched(), puppets, samples)
    patched = answers_of(testbed(version, server).patched(), puppets, samples)

    faults = [
        f"{sample.template} {fault}: {sample.reply} gave {after}"
        for sample, before, after in zip(samples, bare, patched, strict=True)
        if (fault := fault_of(sample, before, after))
    ]
    assert not faults, "\n".join(faults)
    # The comparison says something only where the unpatched server finds calls at all.
    with_calls = {sample.template for sample, said in zip(samples, bare, strict=True) if said.calls}
    assert len(with_calls) >= least_templates


def test_a_whole_reply_tells_an_example_from_a_call_where_the_server_joins_the_text(testbed):
    replies = random_replies(dialects()[JOINS_TEXT], JOINS_TEXT, 40)
    puppets = Puppets({JOINS_TEXT: [reply.pieces for reply in replies]})
    assert any(reply.has_an_example for reply in replies)
    delivered = 0
    with (lab := testbed("1!1.0.0", "llama-server").patched()), puppets.served_by(lab) as say:
        for reply in replies:
            for route in (CHAT, MESSAGES, RESPONSES):
                dictated = puppets.dictation(JOINS_TEXT, reply.pieces)
                body = {"tools": tools_for(route, SCHEMAS), "extra_params": dictated}
                body["chat_template_kwargs"] = variables_of(JOINS_TEXT)
                whole = say(JOINS_TEXT, reply.pieces, route, **body)
                stream = say(JOINS_TEXT, reply.pieces, route, **body, stream=True)
                assert EXAMPLE not in str(whole.calls), (route, reply)
                assert whole.calls == stream.calls, (route, reply)
                assert whole.text.strip() == stream.text.strip(), (route, reply)
                delivered += len(whole.calls)
    assert delivered >= len(replies)


def test_the_reader_alone_finds_each_call_that_is_meant():
    """Unpatched, llama-cpp-python has no parser. It gets this reader with none beside it."""
    faults = []
    for template, dialect in dialects().items():
        # Where a call has no tags, as for Llama 3, text around it is a reason to doubt it.
        has_tags = dialect.markup.family != "bare" and "functionary-medium-v3.2" not in template
        finds_calls = has_tags and bool(values_read(dialect, plain_reply(dialect)))
        for reply in random_replies(dialect, template, 45):
            values = values_read(dialect, reply)
            if EXAMPLE in values or (finds_calls and values != reply.values):
                faults.append(f"{template} misreads: {reply} gave {values}")
    assert not faults, "\n".join(faults)


def values_read(dialect, reply):
    reader = dialect.markup.reader("test.tool-calls", dialect.prompt_end, ToolOptions(SCHEMAS))
    text = "".join(reply.pieces)
    pieces = [p for start in range(0, len(text), 7) for p in reader.feed(text[start : start + 7])]
    pieces += reader.finish(is_cut=False)
    calls = [piece for piece in pieces if isinstance(piece, ToolCall)]
    return [json.loads(call.arguments).get("first_key") for call in calls]
