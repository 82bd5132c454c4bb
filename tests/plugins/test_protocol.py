"""The dialects, on replies that validate as the official clients' own types."""

import json

import anthropic.types
import openai.types.chat
import openai.types.responses
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from fixserve import ApiError, Chunk, Request
from fixserve.protocol import sse
from fixserve.protocol.anthropic.writer import MessageWriter
from fixserve.protocol.chat_writer import written_ending
from fixserve.protocol.collecting import GrowingCall
from fixserve.protocol.events import Error, Finish, Reasoning, Text, ToolCall, Usage
from fixserve.protocol.request import dialect_of
from fixserve.protocol.responses.tools import GrowingFreeText, Tools
from fixserve.protocol.responses.writer import ResponseWriter

CHAT, MESSAGES, RESPONSES = ROUTES = ("/v1/chat/completions", "/v1/messages", "/v1/responses")
ARGUMENTS = '{"input_tokens": 1000}'
CALL = {"name": "f", "arguments": ARGUMENTS}
WHOLE = {
    CHAT: {
        "choices": [
            {
                "message": {
                    "reasoning_content": "Hm",
                    "content": "Hi",
                    "tool_calls": [{"function": CALL}],
                },
                "finish_reason": "length",
            }
        ],
        "usage": {
            "prompt_tokens": 10,
            "completion_tokens": 3,
            "total_tokens": 13,
            "prompt_tokens_details": {"cached_tokens": 4},
        },
    },
    MESSAGES: {
        "content": [
            {"type": "thinking", "thinking": "Hm"},
            {"type": "text", "text": "Hi"},
            {"type": "tool_use", "name": "f", "input": json.loads(ARGUMENTS)},
        ],
        "stop_reason": "max_tokens",
        "usage": {"input_tokens": 6, "cache_read_input_tokens": 4, "output_tokens": 3},
    },
    RESPONSES: {
        "status": "incomplete",
        "output": [
            {"type": "reasoning", "content": [{"text": "Hm"}]},
            {"type": "message", "content": [{"text": "Hi"}]},
            {"type": "function_call", **CALL},
        ],
        "usage": {
            "input_tokens": 10,
            "input_tokens_details": {"cached_tokens": 4},
            "output_tokens": 3,
            "total_tokens": 13,
        },
    },
}


def chunk(route, data):
    return Chunk.of(
        data if isinstance(data, bytes) else json.dumps(data).encode(), dialect_of(route)
    )


@pytest.mark.parametrize("route", ROUTES)
def test_one_reply_says_the_same_in_each_dialect(route):
    call = ToolCall(0 if route == CHAT else 2, "f", ARGUMENTS)
    expected = [Reasoning("Hm"), Text("Hi"), call, Finish("length"), Usage(10, 4, 3)]
    assert chunk(route, WHOLE[route]).events == expected


@pytest.mark.parametrize("route", ROUTES)
def test_shifting_the_counts_changes_nothing_else(route):
    before = chunk(route, WHOLE[route])
    after = before.edited(lambda reply: before.dialect.shifted(reply, -2, -1, 5))
    assert (after.usage, after.content) == (Usage(8, 3, 8), before.content)
    assert after.json["usage"].get("total_tokens", 16) == 16
    assert before.edited(before.dialect.shifted) is before


def test_a_chunk_is_parsed_only_when_asked_and_then_once(monkeypatch):
    parsed, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda *a, **kw: parsed.append(a) or loads(*a, **kw))
    token = chunk(CHAT, b'data: {"choices":[{"delta":{"content":"Hi"}}]}\n\n')
    assert (token.error, token.usage, token.is_done, parsed) == (None, None, False, [])
    assert Chunk.of(token, token.dialect).events == token.content == [Text("Hi")]
    assert len(parsed) == 1


def test_text_that_looks_like_an_error_is_text():
    assert chunk(CHAT, b'data: {"choices":[{"text":"error"}]}\n\n').events == [Text("error")]


@pytest.mark.parametrize("route", ROUTES)
def test_an_error_reads_back_whole_or_as_an_event(route):
    error, dialect = ApiError("Gone.", status=503, code="gone"), dialect_of(route)
    for data in (dialect.error_body(error), dialect.error_event(error)):
        assert chunk(route, data).events == [Error("Gone.", "gone")]


@pytest.mark.parametrize("status", [400, 401, 403, 404, 429, 500, 503])
def test_errors_have_the_official_types(status):
    error = ApiError("No.", status=status)
    anthropic.types.ErrorResponse.model_validate(
        dialect_of(MESSAGES).error_body(error) | {"request_id": None}
    )
    event = sse.parse(dialect_of(RESPONSES).error_event(error))
    assert openai.types.responses.ResponseErrorEvent(**event).message == "No."


def written_chat(stream):
    body = {"model": "m", "stream": stream, "stream_options": {"include_usage": True}}
    ending = {"finish_reason": "length"}
    return [
        chunk(CHAT, data) for data in written_ending(body, {}, [Text("Hi")], Usage(5, 1, 2), ending)
    ]


def translated(writer, stream):
    chunks = written_chat(stream)
    if not stream:
        return [writer.translate_whole(chunks[0])]
    events = [event for each in chunks for event in writer.translate_event(each)]
    return events + writer.translate_end()


@pytest.mark.parametrize(
    ("route", "whole", "event"),
    [
        (CHAT, openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
        (MESSAGES, anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
        (RESPONSES, openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_fixserve_writes_has_the_official_types(route, whole, event, stream):
    writers = {
        MESSAGES: MessageWriter("m", {}),
        RESPONSES: ResponseWriter("m", {}, Tools(print), keep=print),
    }
    pieces = written_chat(stream) if route == CHAT else translated(writers[route], stream)
    written = [chunk(route, bytes(piece)) for piece in pieces]
    for piece in (piece for piece in written if not piece.is_done):
        TypeAdapter(event if stream else whole).validate_python(piece.json)
    said = [part for piece in written for part in piece.events]
    assert Text("Hi") in said
    assert Finish("length") in said
    # Open Responses requires a count of the reasoning.
    assert said[-1] == Usage(5, 1, 2, reasoning=0 if route == RESPONSES else None)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, {"max_completion_tokens": 7, "max_tokens": 9}),
        (MESSAGES, {"max_tokens": 7}),
        (RESPONSES, {"max_output_tokens": 7}),
    ],
)
def test_a_request_knows_its_limit_in_any_dialect(route, body):
    request = Request(route, body)
    assert (request.limit, request.is_chat, request.streams) == (7, True, False)
    assert request.with_body(request.dialect.limited(body, 3)).limit == 3


@settings(max_examples=300)
@given(
    st.sampled_from(ROUTES),
    st.sampled_from([b"", b"{", b"data: ", b"event: error\ndata: "]),
    st.binary(),
)
def test_bytes_that_are_no_reply_say_nothing_and_stay_as_they_are(route, start, rest):
    garbled = chunk(route, start + rest)
    assert (garbled.content, garbled.usage) == ([], None)
    assert garbled.edited(lambda reply: reply) == start + rest


@pytest.mark.parametrize("step", [1, 2, 5])
def test_free_text_and_the_end_of_a_call_are_found_however_its_arguments_are_cut_up(step):
    text = 'a "b" \\ {c}]\n\U0001f350 \u00e9\\'
    arguments = json.dumps({"input": text, "more": [{}]})
    pieces = [arguments[start : start + step] for start in range(0, len(arguments), step)]
    assert "".join(map(GrowingFreeText().add, pieces)) == text
    call = GrowingCall(ToolCall(0, "run"))
    for piece in pieces:
        assert not call.is_closed
        call.add(ToolCall(0, "", piece))
    assert (call.is_closed, call.joined.arguments) == (True, arguments)
