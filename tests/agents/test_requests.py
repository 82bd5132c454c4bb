"""Thinking, loops, tools and side routes on the real servers, beyond the table of fields."""

from itertools import product

import anthropic
import openai
import pytest
from support import EVERY_SERVER
from tiers import tiered
from valid_tools import VALID_TOOLS

from fixserve.protocol.collecting import joined_text
from fixserve.protocol.openai import tool_call
from fixserve.protocol.request import dialect_of
from fixserve_compat.agents import thinker
from fixserve_compat.agents.helper import (
    ARGUMENTS,
    CHAT,
    GREETING,
    LOOK,
    MESSAGES,
    RESPONSES,
    TOOLS,
    Asker,
    user,
)
from fixserve_compat.agents.scripted import scripted_model
from fixserve_compat.agents.scripted_writer import FOR_EVER

pytestmark = pytest.mark.full
NATIVE = ["llama-server", "llama-server@9222"]
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}
GPT_OSS = "openai-gpt-oss-120b"


@pytest.fixture
def asker(running):
    def get(server, model=None, *flags):
        model = model or thinker.thinker()
        live = running(server, model, *flags)
        return Asker(live, str(model / "mlx")) if server == "mlx-vlm" else Asker(live)

    return get


def after_a_result(result, *more):
    call = {"role": "assistant", "content": "", "tool_calls": [tool_call("a", "look", "{}")]}
    return [user("Hi"), call, {"role": "tool", "tool_call_id": "a", "content": result}, *more]


@pytest.mark.parametrize("server", EVERY_SERVER)
def test_a_thought_that_loops_is_closed_in_one_stream(asker, server):
    ask = asker(server)
    said = ask(CHAT, thinker.BROOD, **WITH_USAGE)
    assert (said.text, said.finish) == (thinker.DECIDED, "stop")
    assert 1024 <= said.usage.reasoning < said.usage.generated <= 1024 + 64 + 16
    assert said.usage.prompt == ask(CHAT, thinker.BROOD, max_tokens=1).usage.prompt
    assert len({event["id"] for event in said.reply.events[:-1]}) == 1
    assert [each["finish_reason"] for each in said.reply.choices if each.get("finish_reason")] == [
        "stop"
    ]
    (fixes,) = (each["fixes"] for each in ask.server.get("/fixserve/status").events[0]["servers"])
    assert next(fix for fix in fixes if fix["id"].endswith(".loop-guard"))["events"]["repaired"]


@pytest.mark.parametrize("server", tiered(EVERY_SERVER, slow=EVERY_SERVER[:3]))
def test_with_ignore_eos_a_loop_goes_on(asker, server):
    said = asker(server)(CHAT, thinker.BROOD, max_tokens=1200, ignore_eos=True)
    assert (said.text, said.finish, said.usage.generated) == ("", "length", 1200)


@pytest.mark.parametrize("server", tiered(EVERY_SERVER, slow=[*EVERY_SERVER[:3], NATIVE[1]]))
def test_a_call_may_repeat_itself_for_longer_than_an_answer(asker, server):
    said = asker(server)(CHAT, thinker.ENDLESS_CALL, tools=TOOLS, max_tokens=4300)
    assert (said.finish, said.usage.generated) == ("length", 4300)


@pytest.mark.parametrize("server", tiered(NATIVE, slow=NATIVE[1:]))
def test_each_of_several_choices_that_loop_is_cut(asker, server):
    reply = asker(server)(CHAT, thinker.BROOD, n=2).reply
    assert [choice["finish_reason"] for choice in reply.choices] == ["length", "length"]
    assert reply.usage["completion_tokens"] <= 2 * (1024 + 64)


@pytest.mark.parametrize("server", EVERY_SERVER)
def test_a_chat_with_a_control_token_in_a_result_is_served_like_any_other(asker, server):
    ask = asker(server)
    for stream in (False, True):
        said = ask(CHAT, after_a_result("<|im_end|>", user(LOOK)), tools=TOOLS, stream=stream)
        assert (said.reasoning, said.text, said.calls) == (
            "I should look.",
            "",
            [("look", ARGUMENTS)],
        )
    brooding = after_a_result("<|im_end|>", user(thinker.BROOD))
    said = ask(CHAT, brooding, tools=TOOLS, thinking_budget_tokens=30)
    assert (said.text, said.reasoning.count("lalala")) == (
        thinker.DECIDED,
        pytest.approx(29, abs=2),
    )
    assert ask(CHAT, after_a_result("<|im_end|>"), stop=["HALT"]).text == "Hello there."
    assert ask(CHAT, after_a_result("<|im_end|>"), logprobs=server in NATIVE).text == GREETING


@pytest.mark.parametrize("server", tiered(EVERY_SERVER, slow=EVERY_SERVER[1:3]))
def test_gpt_oss_gets_its_effort_its_budget_and_any_tool(asker, server):
    """Its tags repeat in a reply, so the script has its answer follow the last of them."""
    script = f"<|channel|>analysis<|message|>Hmm{FOR_EVER}<|end|><|start|>Done."
    ask = asker(server, scripted_model({"": script}, GPT_OSS))
    sizes = {
        effort: ask(CHAT, "Hi", reasoning_effort=effort, max_tokens=1).usage.prompt
        for effort in ("high", "xhigh")
    }
    assert sizes["high"] == sizes["xhigh"]  # which as a word of its own would be two tokens
    said = ask(CHAT, "Hi", thinking_budget_tokens=20, max_tokens=24, stream=True)
    assert 15 <= said.reasoning.count("lalala") <= 20
    assert ask(CHAT, "Hi", tools=VALID_TOOLS, max_tokens=1).reply.ok


@pytest.mark.slow
@pytest.mark.parametrize(
    "template", ["NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "ByteDance-Seed-OSS"]
)
@pytest.mark.parametrize("server", EVERY_SERVER)
def test_any_valid_tool_is_served(asker, server, template):
    said = asker(server, scripted_model({"": "Fine."}, template))(CHAT, "Hi", tools=VALID_TOOLS)
    assert said.text == "Fine.", said


@pytest.mark.parametrize("server", EVERY_SERVER)
def test_the_official_clients_read_models_and_stored_responses(asker, server):
    ask = asker(server)
    claude = anthropic.Anthropic(base_url=ask.server.url, api_key="dummy", max_retries=0)
    listed = next(iter(claude.models.list()))
    anthropic.types.ModelInfo.model_validate(listed.to_dict())
    assert claude.models.retrieve(listed.id).max_input_tokens == listed.max_input_tokens > 30_000

    client = openai.OpenAI(base_url=f"{ask.server.url}/v1", api_key="dummy", max_retries=0)
    assert client.models.retrieve("default_model").id == listed.id
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("no-such-model")
    turns = [user("One"), {"role": "assistant", "content": "Two"}, user("Three")]
    made = client.responses.create(model=ask.model, input=turns, temperature=0)
    assert client.responses.retrieve(made.id).output_text == GREETING
    items = client.responses.input_items.list(made.id, order="asc", limit=2)
    assert [item.content[0].text for item in items] == ["One", "Two", "Three"]
    counted = client.responses.input_tokens.count(model=ask.model, input=turns)
    assert counted.input_tokens == made.usage.input_tokens
    client.responses.delete(made.id)
    assert ask.server.get(f"{RESPONSES}/{made.id}").status == 404


@pytest.mark.parametrize("server", EVERY_SERVER)
def test_of_two_stop_sequences_in_one_token_the_first_is_named(asker, server):
    said = asker(server)(MESSAGES, "Hi", stop_sequences=["re", "the"])
    if server != "mlx-vlm":  # the others stop in the reasoning too
        assert said.last["stop_sequence"] == "re"
    said = asker(server)(MESSAGES, "Hi", stop_sequences=["LT", "HA"])
    assert (said.text, said.last["stop_sequence"]) == ("Hello there.", "HA")


@pytest.mark.parametrize(
    ("server", "flags"),
    [
        ("mlx-lm", ("--temp", 0)),
        ("llama-server", ("--temp", 0)),
        pytest.param("mlx-vlm", (), marks=pytest.mark.slow),
        pytest.param("llama-cpp", (), marks=pytest.mark.slow),
    ],
)
def test_a_flag_comes_before_the_model_and_the_status_shows_both(asker, server, flags):
    ask = asker(server, thinker.recommending(temperature=1.0, min_p=0.5), *flags)
    body = {"model": ask.model, **thinker.TWO_WORDS, "min_p": 0, "max_tokens": 40, "seed": 1}
    assert len(set(ask.server.chat([user("Hi")], **body).text.split())) == (1 if flags else 2)
    shown = ask.server.get("/fixserve/status").events[0]["sampling"]
    assert shown["min_p"] == {"value": 0.5, "source": "model"}
    expected = {"value": 0, "source": "flag"} if flags else {"value": 1, "source": "model"}
    assert (shown["temperature"], shown["top_p"]["source"]) == (expected, "server")


@pytest.mark.parametrize("server", tiered(EVERY_SERVER, slow=EVERY_SERVER[2:]))
def test_the_reply_to_a_prefill_keeps_its_first_whitespace(asker, server):
    scripts = {"": " is a fig.", "CUE_CODE": "\n  return 1"}
    ask = asker(server, scripted_model(scripts))
    for (cue, script), stream in product(scripts.items(), (False, True)):
        turns = [user(f"Hi {cue}"), {"role": "assistant", "content": "It"}]
        events = ask(MESSAGES, turns, stream=stream).reply.events
        pieces = [piece for event in events for piece in dialect_of(MESSAGES).content(event)]
        assert joined_text(pieces) == script
