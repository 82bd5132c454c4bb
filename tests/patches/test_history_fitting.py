import copy
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from histories import FAMILIES, TOOLS, History
from real_templates import renderer

from fixserve_compat.agents.scripted import templates
from fixserve_patches.shared.history.fitting import fitted
from fixserve_patches.shared.history.template import Findings, Template
from fixserve_patches.shared.tool_calls.samples import Samples

pytestmark = pytest.mark.server  # the templates come from an upstream's source
USER, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}


def fitter(name):
    template = Template(renderer(name), Findings(), has_tools=True)
    return lambda messages: fitted(messages, template)


@pytest.mark.parametrize("name", FAMILIES)
def test_earlier_turns_keep_their_form_and_a_second_fitting_changes_nothing(name):
    fit, render, chance = fitter(name), renderer(name), random.Random(name)
    for _ in range(60):
        history = History(chance)
        history.add("user")
        before = json.dumps(history.messages)
        first = fit([*history.messages])
        assert json.dumps(history.messages) == before
        assert [text for text in history.texts if text not in render(first, TOOLS)] == []
        assert fit(first) == first
        history.add("calls")
        assert fit(history.messages)[: len(first)] == first


@pytest.mark.parametrize("name", FAMILIES)
def test_what_a_template_renders_is_left_as_it_is(name):
    messages = [{"role": "system", "content": "Be brief."}, USER, ANSWER, USER]
    assert fitter(name)(messages) is messages


def test_a_role_that_the_template_has_is_kept_and_one_that_it_lacks_is_not():
    messages = [{"role": "developer", "content": "Be brief."}, USER]
    assert fitter("openai-gpt-oss-120b")(messages) is messages
    assert fitter("Qwen-Qwen3-0.6B")(messages)[0]["role"] == "system"


@pytest.mark.parametrize("messages", [[], [5], [{"role": 1}], [USER | {"content": 5}]])
def test_a_malformed_history_is_left_for_the_server_to_refuse(messages):
    assert fitter(FAMILIES[0])(messages) is messages


def renderer_of_mlx_lm(name):
    """That server parses a call's arguments before the template sees them."""
    render = renderer(name)

    def parse_and_render(messages, tools):
        messages = copy.deepcopy(messages)
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            try:
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
            except (TypeError, ValueError):
                return None
        return render(messages, tools)

    return parse_and_render


def test_no_real_template_gets_another_history_than_one_that_it_renders_whole():
    changed, whole = set(), 0
    for name in sorted(path.stem for path in templates().glob("*.jinja")):
        render, chance = renderer_of_mlx_lm(name), random.Random(name)
        template = Template(render, Findings(), has_tools=True)
        for number in range(30):
            history = History(chance, cuts=False)
            for message in history.messages:
                if message["role"] == "assistant" and number % 3:
                    message["reasoning_content"] = "A thought."
            prompt = render(history.messages, TOOLS) or ""
            printed_values = ("None", "'type': 'text'", '"type": "text"')
            if any(value in prompt for value in printed_values):
                continue
            if all(text in prompt for text in history.texts):
                whole += 1
                if fitted(history.messages, template) is not history.messages:
                    changed.add((name, "with reasoning" if number % 3 else "without"))
    assert whole > 500
    # These look for reasoning in another place, and so would lose it.
    others = ["LFM2.5-8B-A1B", "LFM2.5-VL", "mistralai-Ministral-3-14B-Reasoning-2512"]
    assert changed == {(name, "with reasoning") for name in [*others, "upstage-Solar-Open-100B"]}


def test_a_thread_that_waits_for_a_sample_holds_up_no_other():
    is_waiting = threading.Event()
    is_answered = threading.Event()

    def render_when_answered(messages, tools):
        is_waiting.set()
        return "in time" if is_answered.wait(10) else "given up"

    waiting = Samples(Template(render_when_answered, Findings(), has_tools=True))
    other = Samples(Template(lambda messages, tools: "at once", Findings(), has_tools=True))
    with ThreadPoolExecutor(1) as pool:
        prompt = pool.submit(lambda: waiting.whole_prompt)
        is_waiting.wait()
        assert other.whole_prompt == "at once"
        is_answered.set()
        assert prompt.result() == "in time"
