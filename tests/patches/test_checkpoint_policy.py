import re
import zlib

import jinja2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixserve_patches.shared.checkpoints.plan import INTERVAL, PIECE, choose_stops
from fixserve_patches.shared.checkpoints.recording import Recording
from fixserve_patches.shared.checkpoints.store import CheckpointStore, Saved
from fixserve_patches.shared.checkpoints.tokens import common_length, pack
from fixserve_patches.shared.checkpoints.turns import Turns

# Each family's prompt format, cut down to its turn structure.
TEMPLATES = {
    "ChatML": """{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>
{% endfor %}<|im_start|>assistant\n""",
    "Llama 3": """<|begin_of_text|>{% for m in messages %}<|start_header_id|>\
{{ 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>\n\n{{ m.content }}\
{{ '<|eom_id|>' if m.tool_calls else '<|eot_id|>' }}{% endfor %}\
<|start_header_id|>assistant<|end_header_id|>\n\n""",
    "Gemma": """<bos>{% for m in messages if m.role != 'system' %}<start_of_turn>\
{{ 'model' if m.role == 'assistant' else 'user' }}\n\
{% if loop.first and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}\
{{ m.content }}<end_of_turn>\n{% endfor %}<start_of_turn>model\n""",
    "drops reasoning": """{% for m in messages %}{% if m.role == 'tool' %}\
{% if loop.previtem.role != 'tool' %}<|im_start|>user{% endif %}
<tool_response>\n{{ m.content }}\n</tool_response>\
{% if loop.last or loop.nextitem.role != 'tool' %}<|im_end|>\n{% endif %}\
{% else %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endif %}\
{% endfor %}<|im_start|>assistant\n<think>\n""",
    "plain text": """{% for m in messages %}### {{ m.role | title }}:\n{{ m.content }}\n\n\
{% endfor %}### Assistant:\n""",
}


def tokenize(text):
    return [zlib.crc32(piece.encode()) for piece in re.findall(r"<[^<> ]+>| ?\w+|\n+|#+|.", text)]


def say(role, word):
    return {"role": role, "content": " ".join(f"{word}{n}" for n in range(PIECE))}


CHAT = [
    say("system", "rule"),
    say("user", "ask"),
    say("assistant", "<think>hm</think>call") | {"tool_calls": [{}]},
    say("tool", "result"),
    say("tool", "outcome"),
    say("assistant", "answer"),
    say("user", "more"),
]


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_checkpoint_sits_just_before_every_long_message_and_the_reply(family):
    template = jinja2.Template(TEMPLATES[family], keep_trailing_newline=True)
    turns = Turns(lambda messages: template.render(messages=messages), tokenize)

    def prompt_of(messages):
        return pack(tokenize(template.render(messages=messages)))

    prompt = prompt_of(CHAT)
    size = len(prompt) // 8
    places = {
        "boundaries": turns.boundaries(prompt),
        "system_end": turns.system_end(prompt, CHAT, {}),
    }
    stops = choose_stops(size, 0, **places)
    edits = [[*CHAT[:index], CHAT[index] | {"content": "no"}] for index in range(1, len(CHAT))]
    for changed in [*edits, [*CHAT, say("assistant", "<think>x</think>so"), say("user", "and")]]:
        diverges = min(common_length(prompt, prompt_of(changed)), size - 1)
        assert diverges - max(stop for stop in stops if stop <= diverges) <= 12
    assert len(stops) <= len(CHAT)


def test_a_template_that_raises_leaves_intervals_and_the_end():
    turns = Turns(lambda messages: 1 / 0, tokenize)
    assert turns.boundaries(pack(range(99))) == []
    assert choose_stops(2500, 0) == [INTERVAL, 2 * INTERVAL, 2499]


def test_a_tight_limit_keeps_the_ends_and_spreads_the_rest():
    stops = choose_stops(1005, 0, boundaries=range(100, 1001, 100), system_end=100, limit=4)
    assert stops == [100, 400, 700, 1000]


def read(store, tokens, *, size=10, boundaries=None, model="m"):
    """Serve a prompt as a server would. Each state is the tokens that it has read."""
    prompt = pack(tokens)
    found = store.nearest(model, prompt)
    start = found[1] if found else 0
    if found:
        assert found[0].checkpoints[start].state == tokens[:start]
        assert found[0].body.state[:start] == tokens[:start]
    turn_ends = range(50, len(tokens), 50) if boundaries is None else boundaries
    recording = Recording(store, model, prompt, start, turn_ends, None, size)
    while recording.stops:
        read_so_far = tokens[: recording.stops[0]]
        body = Saved(read_so_far, len(read_so_far))
        recording.take(Saved(read_so_far, size), lambda body=body: body)
        assert store.nbytes <= store.budget
        if not recording.stops:
            recording.finish(len(read_so_far), body)
    assert store.nbytes <= store.budget
    return start


def chat(*turns):
    return [token for turn in (0, *turns) for token in [turn] * 50] + [-1] * 5


def test_raw_prompts_get_a_checkpoint_where_they_diverged():
    store = CheckpointStore(10**6)
    starts = [read(store, [0] * 300 + [tail] * 200, boundaries=[]) for tail in (1, 2, 3)]
    assert starts == [0, 0, 300]


def test_memory_grows_with_the_turns_not_their_square():
    store = CheckpointStore(10**9)
    for count in range(1, 201):
        assert read(store, chat(*range(1, count + 1))) == (count * 50 if count > 1 else 0)
    # One body, the system prompt's own, and a checkpoint for each turn.
    assert store.nbytes == 201 * 50 + 50 + 201 * 10


def test_models_do_not_share_checkpoints():
    store = CheckpointStore(10**6)
    assert [read(store, chat(1), model=model) for model in "aba"] == [0, 0, 100]


def test_the_system_prompt_outlives_everything_else():
    store = CheckpointStore(400)
    read(store, chat(1, 2, 3))
    for other in range(10, 40):
        read(store, [other] * 300, boundaries=[])
    assert read(store, chat(1, 2, 3)) == 50


def test_eviction_drops_what_saves_least_for_its_bytes():
    store = CheckpointStore(2500)
    tokens = list(range(1005))
    read(store, tokens, size=300, boundaries=[50, 500, 520, 900, 1000])
    assert sorted(store.nearest("m", pack(tokens))[0].checkpoints) == [50, 500, 900, 1000]


def test_two_conversations_keep_their_ends_under_a_tight_budget():
    store = CheckpointStore(2600)
    for count in range(1, 21):
        for topic in (100, 200):
            start = read(store, chat(*range(topic, topic + count)), size=60)
            assert count == 1 or start == count * 50


@settings(max_examples=150)
@given(st.integers(0, 3000), st.lists(st.lists(st.integers(1, 3), max_size=8), max_size=20))
def test_any_traffic_stays_in_budget_and_restores_only_true_prefixes(budget, chats):
    store = CheckpointStore(budget)
    for turns in chats:
        assert read(store, chat(*turns), size=40) < len(chat(*turns))


def test_a_system_prompt_is_rendered_again_only_when_its_text_changes():
    template, today, rendered = jinja2.Template(TEMPLATES["ChatML"]), ["Monday"], []

    def render(messages):
        rendered.append(messages)
        return f"{today[0]} {template.render(messages=messages)}"

    turns, ends = Turns(render, tokenize), []
    for day in ("Monday", "Monday", "Shrove Tuesday"):
        today[0] = day
        prompt = pack(tokenize(render(CHAT)))
        rendered.clear()
        ends.append((turns.system_end(prompt, CHAT, {}), len(rendered)))
    assert ends == [(ends[0][0], 1), (ends[0][0], 0), (ends[0][0] + 1, 1)]
