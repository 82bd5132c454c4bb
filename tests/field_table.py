"""What each field of each API does. `python tests/field_table.py` writes it into the docs."""

import json
from collections.abc import Callable
from typing import NamedTuple

from field_checks import (
    LIMITS,
    SCHEMA,
    TOOLS,
    all_of,
    calls,
    changes_nothing,
    fits_the_schema,
    is_heard,
    is_refused,
    lengthens_the_prompt,
    limits,
    makes_one_call,
    narrows,
    only_reads,
    penalises,
    samples,
    streams,
    thinks_for,
    turns_thinking_off,
)
from support import ROOT

from fixserve_compat.agents.helper import (
    ARGUMENTS,
    CHAT,
    FUNCTION,
    GREETING,
    HEARD,
    LOOK,
    MESSAGES,
    RESPONSES,
    SECRET,
    user,
)
from fixserve_compat.agents.thinker import FIRST_THOUGHT, FREE_TEXT
from fixserve_compat.matrix.docs import with_part
from fixserve_compat.matrix.render import markdown_table

PAGE = ROOT / "docs" / "fields.md"
_NAMES = {CHAT: "Chat completions", MESSAGES: "Messages", RESPONSES: "Responses"}
_IGNORED = "Ignored, since it cannot change the reply."
_REFUSED = "400."
_OBEYED = "Obeyed."
_USE = {"type": "tool_use", "id": "toolu_1", "name": "look", "input": ARGUMENTS}


class Row(NamedTuple):
    """`fields` are the names of one or several, with spaces between them."""

    fields: str
    effect: str
    check: Callable


def ignored(**fields):
    return Row(" ".join(fields), _IGNORED, changes_nothing(**fields))


def refused(**fields):
    checks = (is_refused(name, **{name: value}) for name, value in fields.items())
    return Row(" ".join(fields), _REFUSED, all_of(*checks))


def _names_a_model(probe):
    listed = probe.ask.server.get("/v1/models").events[0]["data"][0]["id"]
    assert probe(model=listed).text == GREETING


def _follows_its_seed(probe):
    first, again, other = (probe.choices(temperature=1, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def _biases(probe):
    assert set(probe.choices(temperature=0).split()) == {"l"}


def _gives_logprobs(probe):
    entries = probe(logprobs=True, max_tokens=2).reply.logprobs
    assert [entry["logprob"] <= 0 for entry in entries] == [True, True]


def _gives_top_logprobs(probe):
    entries = probe(logprobs=True, top_logprobs=3, max_tokens=1).reply.logprobs
    assert len(entries[0]["top_logprobs"]) == 3


def _gives_two_choices(probe):
    choices = probe(n=2).reply.choices
    assert [choice["message"]["content"] for choice in choices] == [GREETING, GREETING]


def _stops(**fields):
    def check(probe):
        said = probe(**fields)
        assert said.text == "Hello there."
        assert probe.route == CHAT or said.last["stop_sequence"] == "HALT"

    return check


def _ends_with_usage(probe):
    said = probe(stream=True, stream_options={"include_usage": True})
    assert said.usage.prompt == probe().usage.prompt


def _calls_a_custom_tool_of_a_chat(probe):
    tools = [{"type": "custom", "custom": {"name": "edit"}}]
    for stream in (False, True):
        choice = probe(FREE_TEXT, tools=tools, stream=stream).reply.choices[-1]
        (call,) = (choice.get("message") or choice["delta"])["tool_calls"]
        assert (call["type"], call["custom"]) == ("custom", {"name": "edit", "input": "+ fig"})


def _calls_an_older_function(question, **fields):
    def check(probe):
        (choice,) = probe(question, functions=[FUNCTION], **fields).reply.choices
        call = choice["message"]["function_call"]
        assert (choice["finish_reason"], call["name"]) == ("function_call", "look")
        assert json.loads(call["arguments"]) == ARGUMENTS

    return check


def _calls_no_older_function(probe):
    (choice,) = probe(LOOK, functions=[FUNCTION], function_call="none", max_tokens=40).reply.choices
    assert not choice["message"].get("function_call")


def _allows_only(choice_of):
    def check(probe):
        limit = {LIMITS[probe.route]: 60}
        assert probe.calling(LOOK, tool_choice=choice_of("look"), **limit) == ["look"]
        assert "look" not in probe.calling(LOOK, tool_choice=choice_of("wipe"), **limit)

    return check


def _allowed_in_a_chat(name):
    tools = [{"type": "function", "function": {"name": name}}]
    return {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools}}


def _allowed_in_a_response(name):
    return {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": name}]}


def _keeps_earlier_reasoning(probe):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": "Figs."}
    for spelling in (
        {"reasoning_content": SECRET},
        {"reasoning": SECRET},
        {"thinking": SECRET},
        {"thinking_blocks": [{"type": "thinking", "thinking": SECRET}]},
        {"reasoning_details": [{"type": "reasoning.text", "text": SECRET}]},
        {"content": [{"type": "thinking", "thinking": SECRET}]},
    ):
        turn = {"role": "assistant", "content": "", "tool_calls": [call], **spelling}
        assert probe([user("Hi"), turn, result], tools=TOOLS[CHAT]).text == HEARD, spelling


def _after_a_result(probe, thought=(), **result):
    blocks = [{"type": "tool_result", "tool_use_id": "toolu_1", "content": "Figs.", **result}]
    turns = [user("Hi"), {"role": "assistant", "content": [*thought, _USE]}, user(blocks)]
    return probe(turns, tools=TOOLS[MESSAGES])


def _tells_of_an_error(probe):
    assert _after_a_result(probe, is_error=True).usage.prompt > _after_a_result(probe).usage.prompt


def _serves_a_reference(probe):
    reference = {"type": "tool_reference", "tool_name": "wipe"}
    assert _after_a_result(probe, content=[reference]).text == GREETING


def _goes_on_with_a_prefill(probe):
    """The script goes on after the opening of a call, and starts over after any other end."""
    turns = [user(LOOK), {"role": "assistant", "content": "Here: <tool_call>"}]
    for stream in (False, True):
        assert probe(turns, stream=stream).text.startswith("<function=look>")


def _omits_thinking(probe):
    thinking = {"type": "adaptive", "display": "omitted"}
    assert probe(thinking=thinking, stream=True).reasoning == ""
    block, answer = probe(thinking=thinking).last["content"]
    assert (block["thinking"], answer["text"]) == ("", GREETING)
    shown = {"type": "thinking", "thinking": FIRST_THOUGHT, "signature": "unsigned"}
    sizes = [_after_a_result(probe, each).usage.prompt for each in ([block], [shown], [])]
    assert sizes[0] == sizes[1] > sizes[2]


def _is_echoed(**fields):
    def check(probe):
        said = probe(**fields)
        assert (said.text, {name: said.last[name] for name in fields}) == (GREETING, fields)

    return check


def _goes_on_from_a_response(probe):
    assert probe(previous_response_id=probe(SECRET).last["id"]).text == HEARD


def _is_not_stored(probe):
    stored, other = (probe(store=store).last["id"] for store in (True, False))
    statuses = [probe.ask.server.get(f"{RESPONSES}/{each}").status for each in (stored, other)]
    assert statuses == [200, 404]


def _truncates(probe):
    turns = [user(SECRET + " fig" * 33000), {"role": "assistant", "content": "Yes."}, user("Hi")]
    assert probe.ask(RESPONSES, turns, truncation="disabled").reply.status == 400
    assert probe(turns, truncation="auto").text == GREETING


def _compacts_or_refuses(probe):
    fields = {"context_management": [{"type": "compaction", "compact_threshold": 20000}]}
    is_mlx_vlm = probe.ask.model != "default_model"
    check = changes_nothing(**fields) if is_mlx_vlm else is_refused("context_management", **fields)
    check(probe)


def _summarises(name):
    def check(probe):
        thought = probe(reasoning={name: "auto"}).last["output"][0]
        assert thought["summary"] == [{"type": "summary_text", "text": FIRST_THOUGHT}]

    return check


def _drops_earlier_reasoning(probe):
    """The template leaves it out after a user's message too, so here it has to stay."""
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": SECRET}]}
    call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
    turns = [
        user("Hi"),
        thought,
        call,
        {"type": "function_call_output", "call_id": "a", "output": "."},
    ]
    fields = {"tools": TOOLS[RESPONSES], "reasoning": {"context": "current_turn"}}
    assert probe(turns, **fields).text == HEARD
    assert probe([*turns, user("More")], **fields).text == GREETING


_MODEL = Row("model", "[Names](agents.md#names) the model.", _names_a_model)
_STREAM = Row("stream", _OBEYED, streams)
_TEMPERATURE = Row(
    "temperature", "Obeyed. Without it, [the default](requests.md#sampling).", samples
)
_TOP_P = Row("top_p", _OBEYED, narrows(top_p=0.1))
_EFFORT = "Sets [the effort](requests.md#thinking)."
_VERBOSITY = "`low` and `high` add a sentence to the system prompt."
_ALLOWED = "With `allowed_tools` the model is offered only those, and a call to another is text."

ROWS = {
    CHAT: [
        _MODEL,
        Row(
            "messages",
            "Obeyed. Earlier reasoning is read [in any spelling](requests.md#thinking).",
            all_of(is_heard(SECRET), _keeps_earlier_reasoning, is_refused("messages", [])),
        ),
        _STREAM,
        Row("stream_options", _OBEYED, _ends_with_usage),
        Row("max_tokens", _OBEYED, limits("max_tokens")),
        Row("max_completion_tokens", _OBEYED, limits("max_completion_tokens")),
        Row("stop", _OBEYED, _stops(stop=["HALT"])),
        Row("n", _OBEYED, _gives_two_choices),
        _TEMPERATURE,
        _TOP_P,
        Row("seed", _OBEYED, _follows_its_seed),
        Row("presence_penalty", _OBEYED, penalises("presence_penalty")),
        Row("frequency_penalty", _OBEYED, penalises("frequency_penalty")),
        Row("logit_bias", _OBEYED, _biases),
        Row(
            "logprobs",
            "Obeyed. 400 on llama-cpp-python with `--logits_all false`.",
            _gives_logprobs,
        ),
        Row(
            "top_logprobs",
            "Obeyed. 400 on mlx-vlm beyond its `--top-logprobs-k`.",
            _gives_top_logprobs,
        ),
        Row(
            "reasoning_effort",
            _EFFORT,
            all_of(
                turns_thinking_off(reasoning_effort="none"),
                thinks_for(512, reasoning_effort="minimal"),
                changes_nothing(reasoning_effort="high"),
                is_refused("reasoning_effort", reasoning_effort="very"),
            ),
        ),
        Row("verbosity", _VERBOSITY, lengthens_the_prompt(verbosity="low")),
        Row(
            "response_format",
            "[Enforced](tool-calls.md#constraints).",
            fits_the_schema(
                reasoning_effort="none",
                response_format={
                    "type": "json_schema",
                    "json_schema": {"name": "a", "schema": SCHEMA},
                },
            ),
        ),
        Row(
            "tools",
            "Obeyed. The model sees a `custom` tool as a function with one string.",
            all_of(calls(LOOK, ["look"]), _calls_a_custom_tool_of_a_chat),
        ),
        Row(
            "tool_choice",
            f"[Enforced](tool-calls.md#constraints). {_ALLOWED}",
            all_of(
                calls(LOOK, [], tool_choice="none", max_tokens=40),
                _allows_only(_allowed_in_a_chat),
            ),
        ),
        Row("parallel_tool_calls", _OBEYED, makes_one_call(parallel_tool_calls=False)),
        Row("functions", "Served as tools.", _calls_an_older_function(LOOK)),
        Row("function_call", "Served as `tool_choice`.", _calls_no_older_function),
        Row(
            "store",
            "With false, [nothing is left on disk](disk-cache.md#private-requests).",
            changes_nothing(store=False),
        ),
        Row(
            "modalities",
            "400 with `audio`.",
            all_of(
                changes_nothing(modalities=["text"]), is_refused("modalities", modalities=["audio"])
            ),
        ),
        refused(
            audio={"voice": "ash", "format": "wav"},
            moderation={"model": "a"},
            web_search_options={},
        ),
        ignored(
            metadata={"a": "b"},
            prediction={"type": "content", "content": "Hello"},
            prompt_cache_key="a",
            prompt_cache_options={"mode": "implicit"},
            prompt_cache_retention="24h",
            safety_identifier="a",
            service_tier="flex",
            user="a",
        ),
    ],
    MESSAGES: [
        _MODEL,
        Row(
            "messages",
            "Obeyed. The model is told of `is_error`, and goes on with a last message of its own.",
            all_of(
                is_heard(SECRET),
                _tells_of_an_error,
                _serves_a_reference,
                _goes_on_with_a_prefill,
                is_refused("messages", []),
            ),
        ),
        Row("system", _OBEYED, is_heard(system=SECRET)),
        _STREAM,
        Row(
            "max_tokens",
            "Obeyed. With 0 the prompt is only read into the cache.",
            all_of(limits("max_tokens"), only_reads(max_tokens=0)),
        ),
        Row("stop_sequences", _OBEYED, _stops(stop_sequences=["more", "HALT"])),
        Row(
            "temperature",
            _TEMPERATURE.effect,
            all_of(samples, is_refused("temperature", temperature=-3)),
        ),
        _TOP_P,
        Row("top_k", _OBEYED, narrows(top_k=1)),
        Row(
            "thinking thinking.type",
            "Turns [thinking](requests.md#thinking) on or off. `between_tools` is off.",
            all_of(
                turns_thinking_off(thinking={"type": "disabled"}),
                turns_thinking_off(thinking={"type": "between_tools"}),
                changes_nothing(thinking={"type": "adaptive"}),
            ),
        ),
        Row(
            "thinking.budget_tokens",
            "The thought is closed there, and the model answers.",
            thinks_for(64, thinking={"type": "enabled", "budget_tokens": 64}),
        ),
        Row(
            "thinking.display",
            "With `omitted` the thought is only in the block's signature.",
            _omits_thinking,
        ),
        Row(
            "output_config output_config.effort",
            _EFFORT,
            all_of(
                changes_nothing(output_config={"effort": "max"}),
                thinks_for(512, output_config={"effort": "minimal"}),
            ),
        ),
        Row(
            "output_config.format",
            "[Enforced](tool-calls.md#constraints).",
            fits_the_schema(
                thinking={"type": "disabled"},
                output_config={"format": {"type": "json_schema", "schema": SCHEMA}},
            ),
        ),
        Row(
            "tools",
            "Obeyed. One that only Anthropic can run is left out.",
            calls(LOOK, ["look"]),
        ),
        Row(
            "tool_choice",
            "[Enforced](tool-calls.md#constraints).",
            all_of(
                calls(LOOK, [], tool_choice={"type": "none"}, max_tokens=40),
                makes_one_call(
                    tool_choice={"type": "auto", "disable_parallel_tool_use": True},
                ),
            ),
        ),
        refused(
            container="a", mcp_servers=[{"type": "url", "name": "a", "url": "https://a.example"}]
        ),
        Row(
            "context_management",
            "Taken, since Claude Code sends it. Nothing is cleared from the history.",
            changes_nothing(
                context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
            ),
        ),
        ignored(
            cache_control={"type": "ephemeral"},
            diagnostics={"previous_message_id": "a"},
            inference_geo="us",
            metadata={"user_id": "a"},
            service_tier="auto",
            speed="fast",
            user_profile_id="a",
            workspace_id="a",
        ),
    ],
    RESPONSES: [
        _MODEL,
        Row("input", _OBEYED, is_heard(SECRET)),
        Row("instructions", _OBEYED, is_heard(instructions=SECRET)),
        Row(
            "previous_response_id",
            "Obeyed, for a [stored](agents.md#three-apis) one.",
            _goes_on_from_a_response,
        ),
        Row("store", _OBEYED, _is_not_stored),
        _STREAM,
        Row("max_output_tokens", _OBEYED, limits("max_output_tokens")),
        Row(
            "truncation",
            "With `auto` the older half of the turns goes, until the rest fits.",
            _truncates,
        ),
        _TEMPERATURE,
        _TOP_P,
        Row(
            "reasoning reasoning.effort",
            _EFFORT,
            all_of(
                turns_thinking_off(reasoning={"effort": "none"}),
                thinks_for(512, reasoning={"effort": "minimal"}),
            ),
        ),
        Row(
            "reasoning.summary reasoning.generate_summary",
            "The reasoning is also given as its own summary.",
            all_of(_summarises("summary"), _summarises("generate_summary")),
        ),
        Row(
            "reasoning.context",
            "With `current_turn`, earlier turns lose their reasoning. Else the template decides.",
            _drops_earlier_reasoning,
        ),
        Row(
            "reasoning.mode",
            "400, unless it is `standard`.",
            is_refused("reasoning.mode", reasoning={"mode": "pro"}),
        ),
        Row(
            "reasoning.experimental",
            _IGNORED,
            changes_nothing(reasoning={"experimental": {"persistent": {"deadline": "24h"}}}),
        ),
        Row(
            "text text.format",
            "[Enforced](tool-calls.md#constraints).",
            fits_the_schema(
                reasoning={"effort": "none"},
                text={"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}},
            ),
        ),
        Row("text.verbosity", _VERBOSITY, lengthens_the_prompt(text={"verbosity": "high"})),
        Row(
            "tools",
            "Obeyed. One that only OpenAI can run is left out.",
            calls(LOOK, ["look"]),
        ),
        Row(
            "tool_choice",
            f"[Enforced](tool-calls.md#constraints). {_ALLOWED} A cloud's tool gets 400.",
            all_of(
                _allows_only(_allowed_in_a_response),
                is_refused(
                    "tool_choice", tools=TOOLS[RESPONSES], tool_choice={"type": "web_search"}
                ),
            ),
        ),
        Row("parallel_tool_calls", _OBEYED, makes_one_call(parallel_tool_calls=False)),
        Row(
            "prompt_cache_options",
            "With `prewarm` the prompt is only read into the cache.",
            only_reads(prompt_cache_options={"prewarm": True}),
        ),
        Row(
            "include",
            "400 with logprobs, which chat completions give. Reasoning comes as plain text.",
            all_of(
                changes_nothing(include=["reasoning.encrypted_content"]),
                is_refused("include", include=["message.output_text.logprobs"]),
            ),
        ),
        Row(
            "context_management",
            "400, except on mlx-vlm, which compacts.",
            _compacts_or_refuses,
        ),
        Row(
            "image",
            "400 if it asks for compression.",
            is_refused("image", image={"context_compression": "enabled"}),
        ),
        refused(
            background=True,
            conversation="a",
            moderation={"model": "a"},
            prompt={"id": "a"},
            top_logprobs=2,
        ),
        Row(
            "metadata max_tool_calls prompt_cache_key safety_identifier",
            "Only repeated in the response. `max_tool_calls` counts the tools that OpenAI runs.",
            _is_echoed(
                metadata={"a": "b"}, max_tool_calls=1, prompt_cache_key="a", safety_identifier="a"
            ),
        ),
        ignored(
            access_programs={},
            background_options={},
            prompt_cache_retention="24h",
            service_tier="flex",
            storage_routing={},
            stream_options={"include_obfuscation": False},
            user="a",
        ),
    ],
}


def updated(page):
    """Return the page with today's tables."""
    parts = []
    for route, rows in ROWS.items():
        cells = (
            [", ".join(f"`{name}`" for name in row.fields.split()), row.effect] for row in rows
        )
        parts.append(f"## {_NAMES[route]}\n\n{markdown_table(('field', 'what happens'), cells)}\n")
    return with_part(page, "fields", "\n".join(parts))


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
