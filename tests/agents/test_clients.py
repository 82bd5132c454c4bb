"""The official clients, with their stream helpers, on every server."""

import asyncio
import json

import anthropic
import openai
import pytest
from official_types import validate
from support import EVERY_SERVER

from fixserve_compat.agents import helper
from fixserve_compat.agents.helper import ARGUMENTS, FUNCTION, LOOK, SEEN, THOUGHT, user
from fixserve_compat.agents.recorder import recording
from fixserve_compat.workloads.requests import words

pytestmark = pytest.mark.full
CONTEXT = 1024
GREEDY = {"model": "default_model", "extra_body": {"temperature": 0}}
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 150}, "max_tokens": 200, **GREEDY}
TOOL = helper.ANTHROPIC_TOOL
FUNCTIONS = [{"type": "function", **FUNCTION, "strict": False}]
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(params=EVERY_SERVER)
def proxy(request, running, folder):
    with recording(running(request.param, helper.helper(CONTEXT)), folder) as proxy:
        yield proxy


def options(proxy, path):
    return {"base_url": f"http://127.0.0.1:{proxy.port}{path}", "api_key": "none", "max_retries": 0}


@pytest.fixture
def gpt(proxy):
    return openai.OpenAI(**options(proxy, "/v1"))


@pytest.fixture
def claude(proxy):
    return anthropic.Anthropic(**options(proxy, ""))


def completion(gpt, stream, **body):
    if not stream:
        return gpt.chat.completions.create(**GREEDY, **body)
    usage = {"include_usage": True}
    with gpt.chat.completions.stream(**GREEDY, **body, stream_options=usage) as events:
        return events.get_final_completion()


def message(claude, stream, **body):
    if not stream:
        return claude.messages.create(**(THINKING | body))
    with claude.messages.stream(**(THINKING | body)) as events:
        return events.get_final_message()


def response(gpt, stream, **body):
    if not stream:
        return gpt.responses.create(**GREEDY, **body)
    with gpt.responses.stream(**GREEDY, **body) as events:
        return list(events)[-1].response


@streamed_or_not
def test_a_tool_loop_in_chat_completions(proxy, gpt, stream):
    first = completion(gpt, stream, messages=[user(LOOK)], tools=helper.TOOLS)
    said = first.choices[0].message
    (call,) = said.tool_calls
    assert (said.role, first.choices[0].finish_reason) == ("assistant", "tool_calls")
    assert (call.function.name, json.loads(call.function.arguments)) == ("look", ARGUMENTS)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Two figs."}
    second = completion(gpt, stream, messages=[user(LOOK), said, result], tools=helper.TOOLS)
    assert second.choices[0].message.content.strip() == SEEN
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 32
    assert validate(proxy.requests) >= 2


@streamed_or_not
def test_a_tool_loop_in_messages(proxy, claude, stream):
    first = message(claude, stream, messages=[user(LOOK)], tools=[TOOL])
    thinking, *_, use = first.content
    assert (thinking.thinking.strip(), first.stop_reason) == (THOUGHT, "tool_use")
    assert (use.name, use.input) == ("look", ARGUMENTS)
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "Two figs."}
    turns = [user(LOOK), {"role": "assistant", "content": first.content}, user([result])]
    second = message(claude, stream, messages=turns, tools=[TOOL])
    assert (second.content[-1].text.strip(), second.stop_reason) == (SEEN, "end_turn")
    asked = {"model": GREEDY["model"], "messages": turns, "thinking": THINKING["thinking"]}
    counted = claude.messages.count_tokens(**asked, tools=[TOOL]).input_tokens
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == counted
    assert second.usage.cache_read_input_tokens > counted / 2
    assert validate(proxy.requests) >= 3


@streamed_or_not
def test_a_tool_loop_in_responses(proxy, gpt, stream):
    first = response(gpt, stream, input=LOOK, tools=FUNCTIONS)
    reasoning, *_, call = first.output
    assert "".join(p.text for p in reasoning.content or reasoning.summary).strip() == THOUGHT
    assert (call.name, json.loads(call.arguments)) == ("look", ARGUMENTS)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Two figs."}
    whole, chained = (
        response(gpt, stream, tools=FUNCTIONS, **history)
        for history in (
            {"input": [user(LOOK), *first.output, result]},
            {"input": [result], "previous_response_id": first.id},
        )
    )
    assert whole.output_text.strip() == chained.output_text.strip() == SEEN
    # mlx-vlm's own store leaves out the reasoning.
    assert 0 <= whole.usage.input_tokens - chained.usage.input_tokens <= 5
    assert chained.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 32
    assert validate(proxy.requests) >= 3


def test_the_agents_sdk_finishes_a_tool_loop(proxy):
    import agents

    looked = []

    @agents.function_tool
    def look(path: str, depth: int) -> str:
        looked.append({"path": path, "depth": depth})
        return "Two figs."

    async def outputs():
        client = openai.AsyncOpenAI(**options(proxy, "/v1"))
        for kind in (agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel):
            agent = agents.Agent("helper", model=kind(GREEDY["model"], client), tools=[look])
            yield (await agents.Runner.run(agent, LOOK)).final_output.strip()
            async for _ in (run := agents.Runner.run_streamed(agent, LOOK)).stream_events():
                pass
            yield run.final_output.strip()

    async def all_outputs():
        return [text async for text in outputs()]

    agents.set_tracing_disabled(True)
    assert (asyncio.run(all_outputs()), looked) == ([SEEN] * 4, [ARGUMENTS] * 4)
    assert validate(proxy.requests) >= 8


@streamed_or_not
def test_a_limit_and_a_stop_string_are_told(proxy, gpt, claude, stream):
    cut = message(claude, stream, messages=[user(helper.RAMBLE)], max_tokens=20)
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 20)
    stopped = message(claude, stream, messages=[user("Hi")], stop_sequences=["HALT"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "HALT")
    cut = response(gpt, stream, input=helper.RAMBLE, max_output_tokens=20)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert validate(proxy.requests) >= 3


@streamed_or_not
def test_a_full_context_gets_400_in_the_words_of_each_api(gpt, claude, stream):
    turns = [user(words(CONTEXT))]
    with pytest.raises(anthropic.BadRequestError, match=rf"too long: \d+ tokens > {CONTEXT} max"):
        message(claude, stream, messages=turns)
    with pytest.raises(openai.BadRequestError, match=f"context length is {CONTEXT} tokens") as chat:
        completion(gpt, stream, messages=turns)
    with pytest.raises(openai.BadRequestError, match="exceeds the context window") as responses:
        response(gpt, stream, input=turns)
    assert chat.value.code == responses.value.code == "context_length_exceeded"


def test_bad_requests_get_the_errors_of_their_api(gpt, claude):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        message(claude, False, messages=[user("Hi"), *[{"role": "assistant", "content": 5}] * 2])
    anthropic.types.ErrorResponse.model_validate({"request_id": None, **refusal.value.body})
    with pytest.raises(openai.APIStatusError, match="not found") as refusal:
        response(gpt, False, input="Hi", previous_response_id="resp_none")
    assert refusal.value.status_code in (400, 404)


def test_the_listed_model_answers_and_has_the_context_size(gpt):
    listed = openai.types.Model.model_validate(gpt.models.list().data[0].to_dict())
    assert listed.context_length == CONTEXT
    first, second = (
        gpt.chat.completions.create(model=name, messages=[user(f"{words(200, 3)} {len(name)}")])
        for name in ("default_model", listed.id)
    )
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 32
