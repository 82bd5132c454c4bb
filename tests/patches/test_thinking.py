"""Thinking is turned on and off, and given each effort, under every real template that can."""

import re

import pytest
from real_templates import controls_of, renderer, source_of

from fixserve import RequestError
from fixserve.protocol.openai import tool_call
from fixserve_compat.agents.scripted import templates
from fixserve_patches.shared.history.fitting import fitted
from fixserve_patches.shared.history.template import TOOLS, Findings, Template
from fixserve_patches.shared.thinking.controls import EFFORTS, QUESTION, learn_controls
from fixserve_patches.shared.thinking.options import ThinkingOptions, thinking_options_of

# What only the prompt with thinking on has, and only the one with thinking off, as read from each.
OPEN = r"<think>\s*\Z"
CLOSED = r"</think>\s*\Z"
SWITCHES = {
    "Apertus-8B-Instruct": ("Deliberation: enabled", "Deliberation: disabled"),
    "Bielik-11B-v3.0-Instruct": (OPEN, r"assistant\n\Z"),
    "ByteDance-Seed-OSS": (r"assistant\n\Z", "thinking budget is 0"),
    "Cohere2MoE": (r"<\|START_THINKING\|>\Z", r"<\|END_THINKING\|>\Z"),
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use": (r"TOKEN\|>\s*\Z", r"<\|END_THINKING\|>\s*\Z"),
    "GLM-4.6": (r"<\|assistant\|>\Z", "/nothink"),
    "GLM-4.7-Flash": (OPEN, CLOSED),
    "HuggingFaceTB-SmolLM3-3B": ("Mode: /think", "Mode: /no_think"),
    "Kimi-K3": ("thinking_effort=", r"response<\|sep\|>\Z"),
    "LFM3": (OPEN, CLOSED),
    "MiniMax-M3": (r"<mm:think>\Z", r"</mm:think>\Z"),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (OPEN, CLOSED),
    "Qwen-QwQ-32B": (OPEN, CLOSED),
    "Qwen-Qwen3-0.6B": (r"assistant\n\Z", CLOSED),
    "Qwen3.5-4B": (OPEN, CLOSED),
    "Reka-Edge": (OPEN, r"assistant:\s*\Z"),
    "Spark2.5": (OPEN, CLOSED),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": (OPEN, CLOSED),
    "deepseek-ai-DeepSeek-V3.1": (OPEN, CLOSED),
    "deepseek-ai-DeepSeek-V3.2": (OPEN, CLOSED),
    "deepseek-ai-DeepSeek-V4": (OPEN, CLOSED),
    "deepseek-ai-DeepSeek-V4-Flash-0731": (OPEN, CLOSED),
    "google-gemma-4-31B-it": (r"<\|think\|>", r"<channel\|>\Z"),
    "ibm-granite-granite-3.3-2B-Instruct": ("write down your thoughts", "helpful AI assistant.<"),
    "inclusionai-ling-3.0-flash": ("detailed thinking on", "detailed thinking off"),
    "llama-cpp-rwkv-world": (OPEN, CLOSED),
    "muse-spark": ("Reasoning strength", r"\A(?!.*Reasoning strength)"),
    "openbmb-MiniCPM5-1B": (OPEN, CLOSED),
    "poolside-Laguna-S-2.1": (OPEN, CLOSED),
    "poolside-Laguna-XS-2.1": (OPEN, CLOSED),
    "poolside-Laguna-XS.2": (OPEN, CLOSED),
    "tencent-Hy3": ("reasoning_effort:high", "reasoning_effort:no_think"),
    "thinkingmachines-Inkling": (r"level: 0\.9", r"level: 0(\.0)?<"),
    "thinkingmachines-Inkling-2-Small": (r"level: 0\.9", r"level: 0(\.0)?<"),
}
USUAL = ("low", "low", "medium", "high", "high", "high")
# The level that each of `EFFORTS` becomes.
LEVELS = {
    "IFM-K2-Horizon": USUAL,
    "Kimi-K3": ("low", "low", "high", "high", "max", "max"),
    "deepseek-ai-DeepSeek-V4": ("medium", "medium", "medium", "medium", "max", "max"),
    "deepseek-ai-DeepSeek-V4-Flash-0731": ("medium", "medium", "medium", "high", "max", "max"),
    "llm-jp-llm-jp-4.1-8b-thinking": USUAL,
    "muse-glimmer": USUAL,
    "muse-spark": ("minimal", "low", "medium", "high", "high", "high"),
    "openai-gpt-oss-120b": USUAL,
    "tencent-Hy3": ("low", "low", "high", "high", "high", "high"),
    "thinkingmachines-Inkling": ("minimal", "low", "medium", "high", "max", "max"),
    "thinkingmachines-Inkling-2-Small": ("minimal", "low", "medium", "high", "max", "max"),
    "upstage-Solar-Open-100B": ("minimal", "low", "high", "high", "high", "high"),
}
NAMES = sorted(path.stem for path in templates().glob("*.jinja"))


def prompt_of(name, **chat):
    thinking = controls_of(name).apply(thinking_options_of(chat), {})
    return renderer(name)(QUESTION, **thinking.variables)


def test_each_switch_and_each_set_of_levels_is_found_and_no_other():
    assert {name for name in NAMES if controls_of(name).off} == SWITCHES.keys()
    assert {name for name in NAMES if controls_of(name).levels} == LEVELS.keys()
    names_one = r"(?<![.(])enable_thinking|reasoning_effort"
    assert {name for name in NAMES if re.search(names_one, source_of(name))} <= {*SWITCHES, *LEVELS}


@pytest.mark.parametrize("name", SWITCHES)
def test_thinking_is_turned_on_and_off(name):
    effort = {"reasoning_effort": "high"} if name == "muse-spark" else {}
    prompts = [prompt_of(name, enable_thinking=is_on, **effort) for is_on in (True, False)]
    found = [[bool(re.search(sign, each, re.S)) for sign in SWITCHES[name]] for each in prompts]
    assert found == [[True, False], [False, True]], prompts


@pytest.mark.parametrize("name", LEVELS)
def test_each_effort_becomes_the_nearest_level(name):
    controls = controls_of(name)
    prompts = [prompt_of(name, reasoning_effort=effort) for effort in EFFORTS]
    own = [{**controls.on, controls.level_name: level} for level in LEVELS[name]]
    assert prompts == [renderer(name)(QUESTION, **variables) for variables in own]
    assert None not in prompts
    assert len(set(prompts)) > 1


def test_an_effort_that_a_template_refuses_becomes_one_that_it_takes():
    def render(variables):
        level = variables.get("reasoning_effort", "xhigh")
        return f"Think {level}" if level in ("low", "medium", "xhigh") else None

    controls = learn_controls(render, "{{ reasoning_effort }}")
    chosen = [controls.nearest_level(effort) for effort in EFFORTS]
    assert chosen == ["low", "low", "medium", "xhigh", "xhigh", "xhigh"]


@pytest.mark.parametrize(
    ("name", "chat", "budget"),
    [
        ("Qwen3.5-4B", {"reasoning_effort": "minimal"}, 512),
        ("Qwen3.5-4B", {"reasoning": {"effort": "low"}}, 2048),
        ("Qwen3.5-4B", {"reasoning_effort": "medium"}, None),
        ("Qwen3.5-4B", {"reasoning_effort": "low", "thinking_budget": 9000}, 9000),
        ("Qwen3.5-4B", {"thinking": {"budget_tokens": 31999}, "max_tokens": 32000}, None),
        ("Qwen3.5-4B", {"reasoning_effort": "none"}, None),
        ("openai-gpt-oss-120b", {"reasoning_effort": "low"}, None),
        ("openai-gpt-oss-120b", {"reasoning_effort": "none"}, 0),
        ("NVIDIA-Nemotron-Nano-v2", {"enable_thinking": False}, 0),
        ("MiniMax-M2", {"thinking": {"type": "disabled"}}, 0),
    ],
)
def test_the_budget(name, chat, budget):
    assert controls_of(name).apply(thinking_options_of(chat), {}).budget == budget


def test_a_template_that_has_a_budget_is_told_of_it():
    assert "which is 1024" in prompt_of("ByteDance-Seed-OSS", thinking_budget_tokens=1024)


def test_a_switch_that_is_off_beats_an_effort():
    chat = {"thinking": {"type": "disabled"}, "reasoning_effort": "high"}
    assert thinking_options_of(chat) == ThinkingOptions(is_on=False)


def test_an_unknown_effort_is_refused_unless_the_template_has_it():
    assert "effort:no_think" in prompt_of("tencent-Hy3", reasoning_effort="no_think")
    with pytest.raises(RequestError, match="reasoning_effort must be one of"):
        prompt_of("tencent-Hy3", reasoning_effort="very")


@pytest.mark.parametrize("spelling", ["reasoning_content", "reasoning", "thinking"])
def test_earlier_reasoning_reaches_each_template_that_has_a_place_for_it(spelling):
    def history(field, text):
        call = tool_call("abcdefghi", "probe_tool", {"key": "value"})
        turn = {"role": "assistant", "content": text, "tool_calls": [call], field: "TheThought"}
        return [*QUESTION, turn, {"role": "tool", "tool_call_id": call["id"], "content": "Done"}]

    have_a_place = []
    for name in NAMES:
        render = renderer(name, enable_thinking=True)
        fields = ("reasoning_content", "reasoning", "thinking")
        if any("TheThought" in (render(history(field, ""), TOOLS) or "") for field in fields):
            have_a_place.append(name)
            messages = fitted(history(spelling, "TheText"), Template(render, Findings(), True))
            prompt = render(messages, TOOLS)
            assert (prompt.count("TheThought"), prompt.count("TheText")) == (1, 1), name
    assert {"openai-gpt-oss-120b", "Qwen3.5-4B", "google-gemma-4-31B-it"} <= set(have_a_place)
