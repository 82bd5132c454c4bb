import json
import math
import random

import pytest
from call_texts import MARKUP, TOOLS, WORDS, WRITERS, random_call
from real_templates import markup_of

from fixserve import CallFormat
from fixserve.protocol.events import Reasoning, Text, ToolCall
from fixserve_patches.shared.tool_calls import streaming
from fixserve_patches.shared.tool_calls.channels import ChannelReader
from fixserve_patches.shared.tool_calls.cursor import Cursor
from fixserve_patches.shared.tool_calls.frames import Parser
from fixserve_patches.shared.tool_calls.options import ToolOptions
from fixserve_patches.shared.tool_calls.reader import MarkupReader

each_family = pytest.mark.parametrize("family", WRITERS)
CALL = ("run", {"text": "ls"})
JSON, QWEN = (WRITERS[family](*CALL) for family in ("json", "qwen"))


def reader_for(family="json", **options):
    if family == "channels":
        return ChannelReader(TOOLS)
    return MarkupReader(Parser(TOOLS, family), ("<think>", "</think>"), **options)


def read(reader, text, chance=None, *, is_cut=False, size=1):
    pieces, place = [], 0
    while place < len(text):
        step = chance.choice([1, 1, 2, 5, 40]) if chance else size
        pieces += reader.feed(text[place : (place := place + step)])
    return [*pieces, *reader.finish(is_cut=is_cut)]


def calls_in(pieces):
    return [(p.name, json.loads(p.arguments)) for p in pieces if isinstance(p, ToolCall)]


def text_in(pieces, kind=object):
    return "".join(p.text for p in pieces if isinstance(p, kind) and not isinstance(p, ToolCall))


def random_reply(family, chance):
    calls = [random_call(chance) for _ in range(chance.choice([1, 1, 2, 3]))]
    lead = "" if family in ("bare", "channels") else chance.choice(["", "Sure.", "Use `x`:\n\n"])
    return lead, calls, [WRITERS[family](*call) for call in calls]


@each_family
def test_valid_calls_survive_exactly_however_the_stream_is_cut_up(family):
    chance = random.Random(family)
    for _ in range(150):
        lead, calls, texts = random_reply(family, chance)
        pieces = read(reader_for(family), text := lead + "\n".join(texts), chance)
        assert (calls_in(pieces), text_in(pieces).strip()) == (calls, lead.strip()), text


@pytest.mark.full
@each_family
def test_a_text_that_breaks_off_gives_only_whole_calls_and_loses_nothing(family):
    chance = random.Random(family)
    for _ in range(12):
        lead, calls, texts = random_reply(family, chance)
        whole = lead + "".join(texts)
        for end in range(len(whole)):
            pieces = read(reader_for(family), whole[:end], size=50, is_cut=True)
            found = calls_in(pieces)
            assert found == calls[: len(found)], whole[:end]
            rest = whole[len(lead + "".join(texts[: len(found)])) : end]
            if family == "channels":  # a header is no text
                rest = rest.partition("<|message|>")[2]
            assert text_in(pieces).endswith(rest), whole[:end]


@pytest.mark.parametrize("family", ["json", "bare", "channels"])
def test_any_jumble_of_markup_reads_the_same_in_any_pieces(family):
    chance = random.Random(family)
    parts = [*MARKUP, *WORDS, "run", "call:", '{"name":"run"', ',"arguments":', "{}", '<|"|>']
    parts += [JSON, QWEN, "</parameter>", "</arg_value>", "<|message|>", "to=run"]
    for _ in range(1500):
        text = "".join(chance.choices(parts, k=chance.randrange(12)))
        whole, pieces = (
            read(reader_for(family), text, size=9999),
            read(reader_for(family), text, chance),
        )
        assert (calls_in(pieces), text_in(pieces)) == (calls_in(whole), text_in(whole)), text
        assert calls_in(whole) or family == "channels" or text_in(whole) == text


@pytest.mark.parametrize(
    "text",
    [
        JSON.removeprefix("<tool_call>"),
        JSON.removesuffix("</tool_call>"),
        QWEN.replace("</function>", ""),
        QWEN.replace("</parameter>\n", ""),
        QWEN.removeprefix("<tool_call>").removesuffix("</tool_call>"),
        WRITERS["glm"](*CALL).removeprefix("<tool_call>"),
        WRITERS["glm"](*CALL).removesuffix("</tool_call>"),
        WRITERS["gemma"](*CALL).removeprefix("<|tool_call>"),
        WRITERS["gemma"](*CALL) + "<|tool_response>",
        WRITERS["mistral"](*CALL).removeprefix("[TOOL_CALLS]"),
        f"<|tool_call>{WRITERS['bare'](*CALL)}<tool_call|>",
        '<tool_call>{"name": "run", "arguments": "{\\"text\\": \\"ls\\"}"}</tool_call>',
        JSON.replace('"ls"}', '"ls",}'),
        JSON.replace('"', "'"),
        JSON.replace('"text"', "text"),
        JSON.replace("}}", "}"),
        JSON.replace("}}", "}}}"),
        JSON.replace('{"name"', '{{"name"').replace("}}", "}}}"),
        JSON.replace('{"name"', '{"function": {"name"').replace("}}", "}}}"),
        "<|tool_call>call:run{text:'ls'}<tool_call|>",
        f"<think>So.{JSON}",
        f"<think>So.\n{QWEN}\n</think>\n",
        f"```sh\nls```\n{JSON}\nDone.",
        f"<think>\n<tool_call><function=run><parameter=text>rm</think>{QWEN}",
    ],
)
def test_a_slip_whose_meaning_is_certain_gives_the_call(text):
    pieces = read(reader_for(), text)
    assert (calls_in(pieces), "<" in text_in(pieces, Text)) == ([CALL], False)


@pytest.mark.parametrize(
    "text",
    [
        f"Write {JSON} to list them.",
        f"{JSON} is how it goes.",
        f"Write `{JSON}`",
        f"```json\n{JSON}\n```",
        f"~~~\n{QWEN}",
        f"> {JSON}",
        f"> The page says: {JSON}",
        f'Write "{JSON}"',
        f"Write {JSON}.",
        f"Write `{JSON}{JSON}` twice.",
        f"Like so: ```json\n{JSON}\n```",
        f"```\nprint(1) # ```\n{JSON}\n```",
        f"Like so:\n\n    {JSON}\n\nSee?",
        "The tags <think> and </think> stand around it.",
        f"Like this:\n{JSON.removesuffix('</tool_call>')}and then the tag.",
        WRITERS["bare"](*CALL),
        JSON.removeprefix("<tool_call>").replace("run", "unknown"),
        '<tool_call>{"name": "run", "text": "ls"}</tool_call>',
        '<tool_call>{"name": "run", "arguments": {"text": "l</tool_call>',
        JSON.replace("ls", r"C:\new\dir"),
        JSON.replace('"ls"', '"ls" "other": "x"'),
        JSON.replace('"ls"', '"echo "a" b"'),
        QWEN.replace("</function>", "<parameter=text>\nrm\n</parameter>\n</function>"),
        "<tool_call> and </tool_call> are tags.",
        f"<think>{JSON} No, better not.</think>Stop.",
        f"<think>{JSON}</think>I will not run that.",
    ],
)
def test_what_only_shows_a_call_stays_as_it_was_written(text):
    pieces = read(reader_for(), text)
    assert (calls_in(pieces), text_in(pieces)) == ([], text)


@pytest.mark.parametrize(
    "text",
    [
        f"Like so: ```py\nx\n```\n{JSON}",
        f"It looks like this: ```\n\n{JSON}\nSo:\n```\nx\n```",
        f"``` opens a block.\n{JSON}\n```\nx\n```",
        f"> ```\n> not closed\n\n{JSON}\n```\nx\n```",
        f"~~~\nnot closed\n{JSON}\nAnd this:\n```\n{QWEN}\n{JSON}\n```",
        f"1. Read it:\n\n    {JSON}\n\n2. Then more.",
        f"Now. {JSON} then more",
        f"> It failed.<|eom|>{JSON}",
    ],
)
def test_a_call_among_markdown_that_does_not_enclose_it_is_delivered(text):
    assert calls_in(read(reader_for(), text)) == [CALL]
    assert calls_in(read(reader_for(), text, size=9999)) == [CALL]


def test_an_escape_that_json_lacks_keeps_its_backslash():
    text = JSON.replace("ls", r"grep \d+\nit\'s")
    assert calls_in(read(reader_for(), text)) == [("run", {"text": "grep \\d+\nit's"})]


def test_a_value_without_its_closing_tag_ends_where_the_next_argument_begins():
    call = ("run", {"text": "ls", "other": "x"})
    text = WRITERS["qwen"](*call).replace("</parameter>\n", "", 1)
    assert calls_in(read(reader_for("qwen"), text)) == [call]


def test_a_call_in_a_code_block_that_the_limit_keeps_open_is_text():
    text = f"```\n{JSON}"
    assert text_in(read(reader_for(), text, is_cut=True)) == text


@pytest.mark.parametrize(
    ("schema", "written", "servers", "value"),
    [
        ({"type": ["string", "integer"]}, "5", "5", "5"),
        ({"description": "Any value."}, "5", "5", "5"),
        ({"type": "integer"}, "null", None, None),
        ({"type": "boolean"}, "yes", False, "yes"),
        ({"type": "string"}, "null", None, "null"),
        ({"type": "string"}, " a ", "a", " a "),
    ],
)
def test_the_servers_type_stands_unless_it_is_wrong(schema, written, servers, value):
    parsed = {"name": "run", "arguments": {"key": servers}}
    own = CallFormat("<tool_call>", "</tool_call>", lambda text: parsed)
    reader = MarkupReader(Parser({"run": {"properties": {"key": schema}}}, "qwen", own))
    calls = calls_in(read(reader, WRITERS["qwen"]("run", {"key": written})))
    assert json.dumps(calls) == json.dumps([("run", {"key": value})])


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        *(("count", text, value) for text, value in (("7", 7), ("7.0", 7), ("None", None))),
        *(("count", text, text) for text in ("all", "1.5", "1e999", "NaN")),
        *(("other", text, text) for text in ("null", "007", " 1 ", '"a"', "[1]", "\nx\n")),
        *(("flag", text, value) for text, value in (("True", True), ("yes", "yes"))),
        ("more", "{'a': True}", {"a": True}),
    ],
)
def test_an_argument_gets_its_type_or_stays_as_written(key, written, value):
    text = WRITERS["qwen"]("run", {key: written})
    assert json.dumps(calls_in(read(reader_for(), text))) == json.dumps([("run", {key: value})])


@pytest.mark.parametrize(
    ("text", "held"),
    [
        ("Hello there", ""),
        ("a < b", ""),
        ("See <tool", "<tool"),
        ("See <tool_call> for more", ""),
        ("Now\nru", "ru"),
        ("Now\nrun it", ""),
        ('{"colour"', ""),
        (f"{JSON}\nAnd so", ""),
    ],
)
def test_text_is_held_only_while_it_may_start_a_call(text, held):
    reader = reader_for()
    assert text_in([p for c in text for p in reader.feed(c)]) + held == text.replace(JSON, "")
    assert text_in(reader.finish(is_cut=False)) == held


@pytest.mark.full
@each_family
def test_a_megabyte_is_read_only_a_few_times_over(family, monkeypatch):
    """Counted in characters, since a clock depends on the machine."""
    sizes, make = [], Cursor.__init__
    monkeypatch.setattr(
        Cursor, "__init__", lambda c, *a, **k: (make(c, *a, **k), sizes.append(c.end))[0]
    )
    monkeypatch.setattr(streaming, "_PAUSE_FOR_A_READING", math.inf)
    call = ("run", {"text": 'a "</tool_call>\n<function=run>' * 35_000})
    text = WRITERS[family](*call)
    assert calls_in(read(reader_for(family), text, size=16)) == [call]
    assert sum(sizes) < 12 * len(text)


def test_a_plugin_adds_a_format_and_its_errors_leave_text():
    added = CallFormat("<<", ">>", lambda text: [{"name": "run", "arguments": {"count": text[1]}}])
    pieces = read(MarkupReader(Parser(TOOLS, "json", added=[added])), "Go.\n<<#7>>\n<<>>")
    assert (calls_in(pieces), text_in(pieces)) == ([("run", {"count": 7})], "Go.\n\n<<>>")


def test_the_servers_parser_keeps_what_it_gets_right_and_each_repair_is_told():
    own = CallFormat("<tool_call>", "</tool_call>", lambda text: json.loads(text) | {"id": "own"})
    told = []
    reader = MarkupReader(Parser(TOOLS, "json", own), repaired=told.append)
    pieces = read(reader, f'{JSON}<tool_call>{{"name": "run"}}</tool_call>')
    assert ([piece.id for piece in pieces], told) == (["own", ""], ["a call with no arguments"])


def test_a_call_inside_a_broken_one_of_an_unknown_format_is_no_call():
    own = CallFormat("<own>", "</own>", json.loads)
    text = f'<own>{{"name": "run", "arguments": {{"text": "\n{QWEN}'
    pieces = read(MarkupReader(Parser(TOOLS, None, own)), text)
    assert (calls_in(pieces), text_in(pieces)) == ([], text)


def test_many_calls_on_one_line_all_count():
    assert calls_in(read(reader_for(), " ".join([JSON] * 9))) == [CALL] * 9


def test_channels_keep_the_analysis_apart():
    text = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes."
    )
    pieces = read(reader_for("channels"), text)
    assert (text_in(pieces, Reasoning), text_in(pieces, Text)) == ("Hm.", "Yes.")


def test_a_message_that_gpt_oss_addresses_to_itself_is_its_answer():
    text = "<|channel|>commentary to=assistant<|channel|>final<|message|>It is 4."
    assert text_in(read(reader_for("channels"), text), Text) == "It is 4."


@pytest.mark.server
@pytest.mark.parametrize(("marked", "value"), [("true", "null"), ("false", None)])
def test_a_value_that_is_marked_as_a_string_stays_one(marked, value):
    markup = markup_of("deepseek-ai-DeepSeek-V4")
    text = markup.sample.replace('"false">7531', f'"{marked}">null')
    schema = {"properties": {"third_key": {"type": ["string", "null"]}}}
    parsed = {"name": "probe_tool", "arguments": {"third_key": None}}
    own = CallFormat(markup.tags[2], markup.syntax.last_tag, lambda text: parsed)
    assert text.startswith(own.opening)
    reader = MarkupReader(markup.parser(ToolOptions({"probe_tool": schema}), own))
    assert calls_in(read(reader, text))[0][1]["third_key"] == value


@pytest.mark.server  # the templates come from an upstream's source
@pytest.mark.parametrize(
    ("name", "family"),
    [
        *(("Qwen3.5-4B", "qwen"), ("Qwen-Qwen3-0.6B", "json"), ("GLM-4.7-Flash", "glm")),
        *(("google-gemma-4-31B-it", "gemma"), ("meta-llama-Llama-3.1-8B-Instruct", "bare")),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "mistral"),
        ("Mistral-Small-3.2-24B-Instruct-2506", "mistral"),
        *(("mistralai-Mistral-Nemo-Instruct-2407", "list"), ("openai-gpt-oss-120b", "channels")),
        *(("deepseek-ai-DeepSeek-V3.1", None), ("MiniMax-M2", None), ("LFM2.5-8B-A1B", None)),
    ],
)
def test_a_real_template_shows_its_family_or_else_its_syntax(name, family):
    markup = markup_of(name)
    assert (markup.family, markup.calls) == (family, True)
